// The light kernels: add, soft cap, RMSNorm, RoPE and the cross-entropy.
#include "formats.h"
#include "functions.h"
#include "kernel.h"

typedef struct {
    const float *x, *y;
    float *out;
    i64 count;
} Add;

KERNEL(add, Add, row_tasks(a->count, 1)) {
    const float *x = a->x, *y = a->y;
    float *restrict out = a->out;
    EACH_ROW(i, a->count, 1) out[i] = x[i] + y[i];
}

typedef struct {
    const float *x;
    float *out;
    i64 count;
    double cap;
} Softcap;

KERNEL(softcap, Softcap, row_tasks(a->count, 1)) {
    float cap = a->cap;
    for (i64 i = task * TASK_ELEMENTS; i < min((task + 1) * TASK_ELEMENTS, a->count); i += LANES)
        store_some(a->out + i, a->count - i, cap * hyperbolic_tangent(load_some(a->x + i, a->count - i, 0) / cap));
}

typedef struct {
    const float *x;
    Dense weight;
    i64 rows, width;
    double eps, offset;
    const float *grad;  // NULL in the forward pass
    float *out;         // or x's gradient
} Norm;

INLINE vec gain_at(i64 format, const Norm *a, i64 i) {
    return load_dense_some(format, a->weight.data, i, a->width - i) + (float)a->offset;
}

INLINE void norm_row(i64 format, const Norm a, i64 row) {
    const float *x = a.x + row * a.width, *grad = a.grad ? a.grad + row * a.width : NULL;
    vec squares = {0}, overlap = {0};
    EACH_VECTOR(i, a.width) {
        vec value = load_some(x + i, a.width - i, 0);
        squares += value * value;
        if (grad) overlap += value * load_some(grad + i, a.width - i, 0) * gain_at(format, &a, i);
    }
    float inverse_rms = 1 / sqrtf(sum(squares) / a.width + (float)a.eps), along = sum(overlap) * inverse_rms / a.width;
    EACH_VECTOR(i, a.width) {
        vec normed = load_some(x + i, a.width - i, 0) * inverse_rms, gain = gain_at(format, &a, i);
        vec result = grad ? inverse_rms * (load_some(grad + i, a.width - i, 0) * gain - normed * along) : normed * gain;
        store_some(a.out + row * a.width + i, a.width - i, result);
    }
}

KERNEL(rms_norm, Norm, row_tasks(a->rows, a->width)) {
    EACH_ROW(row, a->rows, a->width) WITH_DENSE_FORMAT(a->weight.format, norm_row, *a, row);
}

typedef struct {
    const i64 *positions;
    const float *frequencies;
    i64 count, pairs;
    double amplitude;
    float *cos, *sin;
} RopeTable;

KERNEL(rope_table, RopeTable, row_tasks(a->count, a->pairs)) {
    EACH_ROW(row, a->count, a->pairs) {
        for (i64 i = 0; i < a->pairs; i++) {
            float angle = a->positions[row] * a->frequencies[i];
            a->cos[row * a->pairs + i] = cosf(angle) * (float)a->amplitude;
            a->sin[row * a->pairs + i] = sinf(angle) * (float)a->amplitude;
        }
    }
}

typedef struct {
    const float *x;
    i64 batch_stride, head_stride, position_stride;
    i64 batch, heads, length, pairs;
    const float *cos, *sin;
    i64 table_batch;
    float *out;  // [batch, length, heads, dim]
} Rotate;

KERNEL(rotate, Rotate, row_tasks(a->batch * a->length, 2 * a->heads * a->pairs)) {
    const i64 pairs = a->pairs;
    EACH_ROW(token, a->batch * a->length, 2 * a->heads * pairs) {
        i64 at = token % (a->table_batch * a->length) * pairs;
        const float *x = a->x + token / a->length * a->batch_stride + token % a->length * a->position_stride;
        float *out = a->out + token * a->heads * 2 * pairs;
        for (i64 head = 0; head < a->heads; head++, x += a->head_stride, out += 2 * pairs) {
            EACH_VECTOR(i, pairs) {
                vec first = load_some(x + i, pairs - i, 0), second = load_some(x + pairs + i, pairs - i, 0);
                vec cos = load_some(a->cos + at + i, pairs - i, 0), sin = load_some(a->sin + at + i, pairs - i, 0);
                store_some(out + i, pairs - i, first * cos - second * sin);
                store_some(out + pairs + i, pairs - i, second * cos + first * sin);
            }
        }
    }
}

typedef struct {
    float *logits;  // become their own gradient
    const i64 *labels;
    i64 rows, width;
    double cap;  // 0 for none
    float *losses;
} CrossEntropy;

KERNEL(cross_entropy, CrossEntropy, row_tasks(a->rows, a->width)) {
    const i64 width = a->width;
    const float cap = a->cap;
    EACH_ROW(row, a->rows, width) {
        float *logits = a->logits + row * width;
        vec peaks = splat(-INFINITY);
        EACH_VECTOR(i, width) {
            if (cap) store_some(logits + i, width - i, cap * hyperbolic_tangent(load_some(logits + i, width - i, 0) / cap));
            peaks = larger(peaks, load_some(logits + i, width - i, -INFINITY));
        }
        float peak = largest(peaks), chosen = logits[a->labels[row]];
        double total = 0;
        for (i64 start = 0; start < width; start += 1024) {  // one float32 sum would drop a vocabulary's small terms
            vec part = {0};
            for (i64 i = start; i < min(start + 1024, width); i += LANES)
                part += exponential(load_some(logits + i, width - i, -INFINITY) - peak);
            total += sum(part);
        }
        EACH_VECTOR(i, width) {
            vec logit = load_some(logits + i, width - i, 0), grad = exponential(logit - peak) * (float)(1 / total);
            store_some(logits + i, width - i, cap ? grad * (1 - (logit / cap) * (logit / cap)) : grad);
        }
        a->losses[row] = log(total) - (chosen - peak);
        logits[a->labels[row]] -= cap ? 1 - (chosen / cap) * (chosen / cap) : 1;
    }
}
