// act(gate) * up and its gradients, each in one pass. Every activation is g * s(g), for a step s from 0 to 1.
#include "formats.h"
#include "functions.h"

enum { SILU, GELU_TANH, GELU_ERF, CLAMPED_SWIGLU };  // as in ops/activation.py

ARGUMENTS(Gate,
    const char *gate, *up;  // [rows, width]: they may be halves, or alternate columns, of one array
    Format format;
    i64 rows, width, row_stride, step;  // strides are in elements
    i64 activation;
    double alpha, limit;
    const float *grad;  // NULL in the forward pass
    float *out;         // or the gate's gradient
    float *up_grad;
);

// `count` elements from `first`, `step` apart.
INLINE vec load_spaced(Format format, const char *data, i64 first, i64 step, i64 count) {
    if (step == 1) return load_dense_some(format, data, first, count);
    const i64 size = element_bytes(format);
    if (step == 2 && count > LANES)
        return even_lanes(load_dense(format, data, first), load_dense(format, data, first + LANES));
    char lanes[BYTES];
    for (int i = 0; i < LANES; i++) {
        const char *source = data + (first + min(i, count - 1) * step) * size;
        if (size == 4) memcpy(lanes + 4 * i, source, 4);
        else memcpy(lanes + 2 * i, source, 2);
    }
    return load_dense(format, lanes, 0);
}

// s(g), and its derivative in `slope`.
INLINE vec step_of(const int activation, vec g, float alpha, vec *slope) {
    if (activation == GELU_ERF) return normal_integral(g, slope);
    vec rate = splat(activation == CLAMPED_SWIGLU ? alpha : 1);  // s = sigmoid(rate * g)
    vec inner_slope = rate;
    if (activation == GELU_TANH) {
        const float twice_root = 1.5957691216f, cubic = 0.044715f;  // (1 + tanh(u)) / 2 is sigmoid(2u)
        vec square = smaller(splat(900), g * g);  // the step is long flat by then, and the square could overflow
        rate = twice_root + twice_root * cubic * square;
        inner_slope = twice_root + 3 * twice_root * cubic * square;
    }
    vec step = sigmoid(rate * g);
    *slope = step * (1 - step) * inner_slope;
    return step;
}

// `count` elements of one row, read at `from` and written at `to`.
INLINE void gate_span(const int activation, const int backward, const Gate a, i64 from, i64 to, i64 count) {
    const vec limit = splat(a.limit);
    EACH_VECTOR(i, count) {
        const i64 left = count - i;
        const vec gate = load_spaced(a.format, a.gate, from + i * a.step, a.step, left);
        const vec up = load_spaced(a.format, a.up, from + i * a.step, a.step, left);
        vec g = gate, u = up, slope;
        if (activation == CLAMPED_SWIGLU) {
            g = smaller(limit, gate);
            u = smaller(limit, larger(-limit, up)) + 1;
        }
        vec step = step_of(activation, g, a.alpha, &slope);
        if (!backward) {
            store_some(a.out + to + i, left, g * step * u);
            continue;
        }
        vec grad = load_some(a.grad + to + i, left, 0);
        vec gate_grad = grad * u * (step + g * slope);
        vec up_grad = grad * (g * step);
        if (activation == CLAMPED_SWIGLU) {
            gate_grad = choose(gate > limit, splat(0), gate_grad);
            up_grad = choose(magnitude(up) > limit, splat(0), up_grad);
        }
        store_some(a.out + to + i, left, gate_grad);
        store_some(a.up_grad + to + i, left, up_grad);
    }
}

INLINE void gate_range(const int activation, const Gate *a, i64 start, i64 stop) {
    while (start < stop) {
        i64 column = start % a->width;
        i64 from = start / a->width * a->row_stride + column * a->step;
        i64 count = min(a->width - column, stop - start);
        if (a->grad) gate_span(activation, 1, *a, from, start, count);
        else gate_span(activation, 0, *a, from, start, count);
        start += count;
    }
}

KERNEL(gated, Gate, if_known(is_dense(a->format), ceil_div(a->rows * a->width, TASK_ELEMENTS))) {
    i64 start = task * TASK_ELEMENTS;
    i64 stop = min(start + TASK_ELEMENTS, a->rows * a->width);
    switch (a->activation) {
        case SILU: return gate_range(SILU, a, start, stop);
        case GELU_TANH: return gate_range(GELU_TANH, a, start, stop);
        case GELU_ERF: return gate_range(GELU_ERF, a, start, stop);
        case CLAMPED_SWIGLU: return gate_range(CLAMPED_SWIGLU, a, start, stop);
        default: __builtin_trap();
    }
}
