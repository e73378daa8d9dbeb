// act(gate) * up and its gradients, each in one pass. Every activation is g * s(g), for a step s from 0 to 1.
#include "functions.h"
#include "kernel.h"

enum { SILU, GELU_TANH, GELU_ERF, CLAMPED_SWIGLU };

typedef struct {
    const float *gate, *up;
    i64 rows, width, row_stride, step;  // gate and up may be halves, or alternate columns, of one array
    i64 activation;
    double alpha, limit;
    const float *grad;  // NULL in the forward pass
    float *out;         // or the gate's gradient
    float *up_grad;
} Gate;

INLINE vec load_spaced(const float *from, i64 step, i64 count) {
    if (step == 1) return load_some(from, count, 0);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = from[min(i, count - 1) * step];
    return load(lanes);
}

INLINE vec step_of(const int activation, vec g, float alpha, vec *slope) {
    if (activation == GELU_ERF) return normal_integral(g, slope);
    const float twice_root = 1.5957691216f, cubic = 0.044715f;  // (1 + tanh(u)) / 2 is sigmoid(2u)
    vec rate = splat(activation == CLAMPED_SWIGLU ? alpha : 1), rate_of_change = rate;
    if (activation == GELU_TANH) {
        vec square = smaller(splat(900), g * g);  // the step is long flat by then, and the square could overflow
        rate = twice_root + twice_root * cubic * square, rate_of_change = twice_root + 3 * twice_root * cubic * square;
    }
    vec step = sigmoid(rate * g);
    *slope = step * (1 - step) * rate_of_change;
    return step;
}

INLINE void gate_span(const int activation, const int backward, const Gate a, i64 from, i64 to, i64 count) {
    const vec limit = splat(a.limit);
    EACH_VECTOR(i, count) {
        vec gate = load_spaced(a.gate + from + i * a.step, a.step, count - i), g = gate, slope;
        vec up = load_spaced(a.up + from + i * a.step, a.step, count - i), u = up;
        if (activation == CLAMPED_SWIGLU) g = smaller(limit, gate), u = smaller(limit, larger(-limit, up)) + 1;
        vec step = step_of(activation, g, a.alpha, &slope);
        if (!backward) {
            store_some(a.out + to + i, count - i, g * step * u);
            continue;
        }
        vec grad = load_some(a.grad + to + i, count - i, 0);
        vec gate_grad = grad * u * (step + g * slope), up_grad = grad * (g * step);
        if (activation == CLAMPED_SWIGLU) {
            gate_grad = choose(gate > limit, splat(0), gate_grad);
            up_grad = choose(magnitude(up) > limit, splat(0), up_grad);
        }
        store_some(a.out + to + i, count - i, gate_grad);
        store_some(a.up_grad + to + i, count - i, up_grad);
    }
}

INLINE void gate_range(const int activation, const Gate *a, i64 start, i64 stop) {
    for (i64 count; start < stop; start += count) {
        i64 row = start / a->width, column = start % a->width, from = row * a->row_stride + column * a->step;
        count = min(a->width - column, stop - start);
        a->grad ? gate_span(activation, 1, *a, from, start, count) : gate_span(activation, 0, *a, from, start, count);
    }
}

KERNEL(gated, Gate, ceil_div(a->rows * a->width, TASK_ELEMENTS)) {
    i64 start = task * TASK_ELEMENTS, stop = min(start + TASK_ELEMENTS, a->rows * a->width);
    switch (a->activation) {
        case SILU: return gate_range(SILU, a, start, stop);
        case GELU_TANH: return gate_range(GELU_TANH, a, start, stop);
        case GELU_ERF: return gate_range(GELU_ERF, a, start, stop);
        default: return gate_range(CLAMPED_SWIGLU, a, start, stop);
    }
}
