// Rotary position embedding: the table of angles, and the rotation.
#include "attention.h"

ARGUMENTS(RopeTable,
    const i64 *positions;      // [count]
    const float *frequencies;  // [pairs]
    i64 count, pairs;
    double amplitude, growth;  // at position p, the amplitude is times 1 + growth * ln(1 + p / period)
    i64 period;
    float *cos, *sin;  // [count, pairs]
);

KERNEL(rope_table, RopeTable, row_tasks(a->count, a->pairs)) {
    EACH_ROW(row, task, a->count, a->pairs) {
        const float amplitude = a->amplitude * (1 + a->growth * log1p(max(a->positions[row], 0) / a->period));
        for (i64 i = 0; i < a->pairs; i++) {
            float angle = a->positions[row] * a->frequencies[i];
            a->cos[row * a->pairs + i] = cosf(angle) * amplitude;
            a->sin[row * a->pairs + i] = sinf(angle) * amplitude;
        }
    }
}

ARGUMENTS(Rotate,
    const float *x;  // [batch, heads, length, dim]; strides are in floats
    i64 batch_stride, head_stride, position_stride;
    i64 batch, heads, length, dim;
    i64 pairs;               // channels from 2 * pairs on stay as they are
    const float *cos, *sin;  // [table_batch, length, pairs]
    i64 table_batch;         // 1 or batch
    float *out;              // [batch, length, heads, dim]
);

INLINE void rotate_head(const float *x, const float *cos, const float *sin, i64 pairs, i64 dim, float *out) {
    if (dim > 2 * pairs) memcpy(out + 2 * pairs, x + 2 * pairs, (dim - 2 * pairs) * sizeof(float));
    EACH_VECTOR(i, pairs) {
        const i64 left = pairs - i;
        vec first = load_some(x + i, left, 0);
        vec second = load_some(x + pairs + i, left, 0);
        vec cosine = load_some(cos + i, left, 0);
        vec sine = load_some(sin + i, left, 0);
        store_some(out + i, left, first * cosine - second * sine);
        store_some(out + pairs + i, left, second * cosine + first * sine);
    }
}

KERNEL(rotate, Rotate, row_tasks(a->batch * a->length, a->heads * a->dim)) {
    const i64 dim = a->dim;
    EACH_ROW(token, task, a->batch * a->length, a->heads * dim) {
        const i64 angles = token % (a->table_batch * a->length) * a->pairs;
        const float *x = a->x + token / a->length * a->batch_stride + token % a->length * a->position_stride;
        float *out = a->out + token * a->heads * dim;
        for (i64 head = 0; head < a->heads; head++)
            rotate_head(x + head * a->head_stride, a->cos + angles, a->sin + angles, a->pairs, dim, out + head * dim);
    }
}

ARGUMENTS(AppendRotated,
    Heads still, x;  // float32 [batch, heads, length, channels] and [batch, heads, length, 2 * pairs]
    i64 batch, heads, length, channels, pairs;
    i64 interleaved;         // the pairs of x are neighbours
    const float *cos, *sin;  // [table_batch, length, pairs]
    i64 table_batch;         // 1 or batch
    float *out;              // [batch, length, heads, channels + 2 * pairs]
);

KERNEL(append_rotated, AppendRotated, row_tasks(a->batch * a->length * a->heads, a->channels + 2 * a->pairs)) {
    const i64 pairs = a->pairs, dim = a->channels + 2 * pairs;
    EACH_ROW(row, task, a->batch * a->length * a->heads, dim) {
        const i64 head = row % a->heads, token = row / a->heads;
        const i64 entry = token / a->length, position = token % a->length;
        const i64 angles = token % (a->table_batch * a->length) * pairs;
        const float *x = (const float *)head_at(&a->x, entry, head, position);
        float *out = a->out + row * dim, *turned = out + a->channels;
        if (a->channels) memcpy(out, head_at(&a->still, entry, head, position), a->channels * sizeof(float));
        if (a->interleaved) {
            for (i64 i = 0; i < pairs; i++) turned[i] = x[2 * i], turned[pairs + i] = x[2 * i + 1];
            x = turned;
        }
        rotate_head(x, a->cos + angles, a->sin + angles, pairs, 2 * pairs, turned);
    }
}
