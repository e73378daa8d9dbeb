// Sums, products, the sigmoid, SiLU, the delta rule's decay and the soft cap.
#include "formats.h"
#include "functions.h"

ARGUMENTS(Add,
    const float *x, *y;
    i64 count;
    float *out;
);

KERNEL(add, Add, row_tasks(a->count, 1)) {
    const float *x = a->x, *y = a->y;
    float *restrict out = a->out;
    EACH_ROW(i, task, a->count, 1) out[i] = x[i] + y[i];
}

ARGUMENTS(Multiply,
    const float *x;  // [rows, width]; strides are in elements
    i64 rows, width, row_stride;
    Dense y;                 // likewise, or absent
    i64 y_row_stride, y_step;  // the step is 1, or 0 for one value in each row
    double factor;           // in place of an absent y
    float *out;
);

INLINE void multiply_row(Format format, const Multiply a, i64 row) {
    const i64 y_first = row * a.y_row_stride;
    const vec repeated = splat(a.y.data ? element(a.y, y_first) : a.factor);
    EACH_VECTOR(i, a.width) {
        const i64 left = a.width - i;
        const vec y = a.y_step ? load_dense_some(format, a.y.data, y_first + i, left) : repeated;
        store_some(a.out + row * a.width + i, left, load_some(a.x + row * a.row_stride + i, left, 0) * y);
    }
}

KERNEL(multiply, Multiply, if_known(is_dense(a->y.format), row_tasks(a->rows, a->width))) {
    EACH_ROW(row, task, a->rows, a->width) WITH_DENSE_FORMAT(a->y.format, multiply_row, *a, row);
}

ARGUMENTS(Sigmoid,
    const float *x;  // [rows, width]
    i64 rows, width, row_stride;
    float *out;
);

KERNEL(sigmoid, Sigmoid, row_tasks(a->rows, a->width)) {
    EACH_ROW(row, task, a->rows, a->width) {
        EACH_VECTOR(i, a->width) {
            const vec x = load_some(a->x + row * a->row_stride + i, a->width - i, 0);
            store_some(a->out + row * a->width + i, a->width - i, sigmoid(x));
        }
    }
}

ARGUMENTS(Silu,
    const float *x;  // [rows, width]
    i64 rows, width, row_stride;
    double scale;
    float *out;
);

KERNEL(silu, Silu, row_tasks(a->rows, a->width)) {
    EACH_ROW(row, task, a->rows, a->width) {
        EACH_VECTOR(i, a->width) {
            const vec x = load_some(a->x + row * a->row_stride + i, a->width - i, 0) * (float)a->scale;
            store_some(a->out + row * a->width + i, a->width - i, x * sigmoid(x));
        }
    }
}

ARGUMENTS(LogDecay,
    const float *x;  // [rows, width]
    i64 rows, width, row_stride;
    Dense log_rate, bias;  // [width]
    float *out;
);

KERNEL(log_decay, LogDecay,
       if_known(is_dense(a->log_rate.format) && is_dense(a->bias.format), row_tasks(a->rows, a->width))) {
    for (i64 i = 0; i < a->width; i++) {
        const float rate = expf(element(a->log_rate, i));
        const float bias = element(a->bias, i);
        EACH_ROW(row, task, a->rows, a->width) {
            const float x = a->x[row * a->row_stride + i] + bias;
            a->out[row * a->width + i] = -rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
        }
    }
}

ARGUMENTS(Softcap,
    const float *x;
    i64 count;
    double cap;
    float *out;
);

KERNEL(softcap, Softcap, row_tasks(a->count, 1)) {
    const i64 stop = min((task + 1) * TASK_ELEMENTS, a->count);
    for (i64 i = task * TASK_ELEMENTS; i < stop; i += LANES)
        store_some(a->out + i, stop - i, capped(load_some(a->x + i, stop - i, 0), a->cap));
}
