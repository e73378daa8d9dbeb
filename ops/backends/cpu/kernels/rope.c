// Rotary position embedding: the table of angles, and the rotation.
#include "kernel.h"

ARGUMENTS(RopeTable,
    const i64 *positions;      // [count]
    const float *frequencies;  // [pairs]
    i64 count, pairs;
    double amplitude;
    float *cos, *sin;  // [count, pairs]
);

KERNEL(rope_table, RopeTable, row_tasks(a->count, a->pairs)) {
    EACH_ROW(row, task, a->count, a->pairs) {
        for (i64 i = 0; i < a->pairs; i++) {
            float angle = a->positions[row] * a->frequencies[i];
            a->cos[row * a->pairs + i] = cosf(angle) * (float)a->amplitude;
            a->sin[row * a->pairs + i] = sinf(angle) * (float)a->amplitude;
        }
    }
}

ARGUMENTS(Rotate,
    const float *x;  // [batch, heads, length, 2 * pairs]; strides are in floats
    i64 batch_stride, head_stride, position_stride;
    i64 batch, heads, length, pairs;
    const float *cos, *sin;  // [table_batch, length, pairs]
    i64 table_batch;         // 1 or batch
    float *out;              // [batch, length, heads, 2 * pairs]
);

INLINE void rotate_head(const float *x, const float *cos, const float *sin, i64 pairs, float *out) {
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

KERNEL(rotate, Rotate, row_tasks(a->batch * a->length, 2 * a->heads * a->pairs)) {
    const i64 dim = 2 * a->pairs;
    EACH_ROW(token, task, a->batch * a->length, a->heads * dim) {
        const i64 angles = token % (a->table_batch * a->length) * a->pairs;
        const float *x = a->x + token / a->length * a->batch_stride + token % a->length * a->position_stride;
        float *out = a->out + token * a->heads * dim;
        for (i64 head = 0; head < a->heads; head++)
            rotate_head(x + head * a->head_stride, a->cos + angles, a->sin + angles, a->pairs, out + head * dim);
    }
}
