// Several residual streams, [tokens, streams, width]: copying, reading, writing and gating them.
#include "formats.h"
#include "functions.h"

ARGUMENTS(Streams,
    i64 tokens, streams, width;
    float *out;
);

#define TOKEN_TASKS(s) row_tasks((s).tokens, (s).streams * (s).width)
#define EACH_TOKEN(token, task, s) EACH_ROW(token, task, (s).tokens, (s).streams * (s).width)

ARGUMENTS(CopyStreams,
    Streams s;
    const float *x;  // [tokens, width]
);

KERNEL(copy_streams, CopyStreams, TOKEN_TASKS(a->s)) {
    const Streams s = a->s;
    EACH_TOKEN(token, task, s) {
        for (i64 row = token * s.streams; row < (token + 1) * s.streams; row++)
            memcpy(s.out + row * s.width, a->x + token * s.width, s.width * sizeof(float));
    }
}

ARGUMENTS(ReadStreams,
    Streams s;  // whose `out` is [tokens, width]
    const float *x, *logits;
);

KERNEL(read_streams, ReadStreams, TOKEN_TASKS(a->s)) {
    const Streams s = a->s;
    EACH_TOKEN(token, task, s) {
        EACH_VECTOR(i, s.width) {
            const i64 left = s.width - i;
            vec total = {0};
            for (i64 row = token * s.streams; row < (token + 1) * s.streams; row++) {
                const vec gate = sigmoid(load_some(a->logits + row * s.width + i, left, 0));
                total = madd(gate, load_some(a->x + row * s.width + i, left, 0), total);
            }
            store_some(s.out + token * s.width + i, left, total / (float)s.streams);
        }
    }
}

ARGUMENTS(WriteStreams,
    Streams s;
    const float *x;
    const float *y;       // [tokens, width]
    const float *logits;  // [tokens, streams]
);

KERNEL(write_streams, WriteStreams, TOKEN_TASKS(a->s)) {
    const Streams s = a->s;
    EACH_TOKEN(token, task, s) {
        for (i64 row = token * s.streams; row < (token + 1) * s.streams; row++) {
            const vec gate = 2 * sigmoid(splat(a->logits[row] / s.streams));
            EACH_VECTOR(i, s.width) {
                const i64 left = s.width - i, place = row * s.width + i;
                const vec y = load_some(a->y + token * s.width + i, left, 0);
                store_some(s.out + place, left, madd(gate, y, load_some(a->x + place, left, 0)));
            }
        }
    }
}

ARGUMENTS(GateStreams,
    Streams s;
    const float *q, *k;
    const float *v;  // [tokens, width]
    double least_score;
);

INLINE float signed_root(float score, float least) {
    return score == 0 ? 0 : copysignf(sqrtf(fabsf(score) < least ? least : fabsf(score)), score);
}

KERNEL(gate_streams, GateStreams, TOKEN_TASKS(a->s)) {
    const Streams s = a->s;
    EACH_TOKEN(token, task, s) {
        for (i64 row = token * s.streams; row < (token + 1) * s.streams; row++) {
            vec products = {0};
            EACH_VECTOR(i, s.width) {
                const i64 left = s.width - i, place = row * s.width + i;
                products = madd(load_some(a->q + place, left, 0), load_some(a->k + place, left, 0), products);
            }
            const vec gate = sigmoid(splat(signed_root(sum(products) / sqrtf(s.width), a->least_score)));
            EACH_VECTOR(i, s.width) {
                const i64 left = s.width - i;
                store_some(s.out + row * s.width + i, left, gate * load_some(a->v + token * s.width + i, left, 0));
            }
        }
    }
}
