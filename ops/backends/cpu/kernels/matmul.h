// y = scale * x @ W.T + bias, for one matrix or for rows grouped by expert: the arguments, and their division into tasks.
#pragma once
#include "kernel.h"
#include "tiles.h"

typedef struct {
    Matrix w;
    i64 transposed;  // stored rows run along the outputs, not the inputs
    i64 tokens, inputs, outputs;
    const i64 *offsets;  // [experts + 1], or NULL
    i64 experts;
    Dense bias;
    double scale;
    i64 accumulate;  // add to y
    float *y;
    i64 task_tokens, task_outputs;
} Matmul;

typedef struct {
    i64 expert, token, tokens, output, outputs;  // where the part starts, and its size
    i64 expert_tokens;                           // chooses the method, which so never depends on the division
} Part;

INLINE i64 first_token(const Matmul *m, i64 expert) { return m->offsets ? m->offsets[expert] : expert * m->tokens; }

INLINE i64 expert_tasks(const Matmul *m, i64 expert) {
    i64 tokens = first_token(m, expert + 1) - first_token(m, expert);
    return tokens ? ceil_div(tokens, m->task_tokens) * ceil_div(m->outputs, m->task_outputs) : 0;
}

static inline i64 matmul_tasks(const Matmul *m) {
    i64 tasks = 0;
    for (i64 expert = 0; expert < m->experts; expert++) tasks += expert_tasks(m, expert);
    return tasks;
}

static inline Part part_of(const Matmul *m, i64 task) {
    i64 expert = 0;
    while (task >= expert_tasks(m, expert)) task -= expert_tasks(m, expert++);
    i64 across = ceil_div(m->outputs, m->task_outputs), first = first_token(m, expert), stop = first_token(m, expert + 1);
    i64 token = first + task / across * m->task_tokens, output = task % across * m->task_outputs;
    return (Part){expert, token, min(m->task_tokens, stop - token), output, min(m->task_outputs, m->outputs - output), stop - first};
}

// For tiles, which add to y: put the bias there. Returns whether y now holds anything.
static inline int start_with_bias(const Matmul *m, Part part) {
    for (i64 t = part.token; m->bias.data && t < part.token + part.tokens; t++) {
        float *y = m->y + t * m->outputs + part.output;
        EACH_VECTOR(i, part.outputs) {
            i64 left = part.outputs - i;
            vec bias = load_dense_some(m->bias.format, m->bias.data, part.expert * m->outputs + part.output + i, left);
            store_some(y + i, left, m->accumulate ? bias + load_some(y + i, left, 0) : bias);
        }
    }
    return m->accumulate || m->bias.data;
}

// For dot products: step i takes row i of each quarter of the part. A quarter that has run out stays on its last row.
#define MOST_DOT_TOKENS 24
typedef float Dots[MOST_DOT_TOKENS][STREAMS];

typedef struct {
    i64 step, length;
    i64 plain_steps;  // decoding's usual case, worth a short cut: one token, nothing to add, and no quarter at its end
    Row rows[STREAMS];
} Streams;

INLINE Streams streams_of(const Matmul *m, Part part) {
    Streams s = {.length = ceil_div(part.outputs, STREAMS)};
    if (part.tokens == 1 && !m->bias.data && !m->accumulate) s.plain_steps = part.outputs - (STREAMS - 1) * s.length - 1;
    for (int r = 0; r < STREAMS; r++) s.rows[r] = row_of(&m->w, part.expert, part.output + min(r * s.length, part.outputs - 1));
    return s;
}

// Writes this step's results, and moves on.
INLINE void advance(const Matmul *m, Part part, Streams *s, Dots dots) {
    const float scale = m->scale;
    if (s->step < s->plain_steps) {
        float *y = m->y + part.token * m->outputs + part.output + s->step++;
        const i64 stride = m->w.row_stride, scales_stride = m->w.scales_row_stride;
        UNROLLED for (int r = 0; r < STREAMS; r++) {
            y[r * s->length] = scale * dots[0][r];
            s->rows[r].data += stride;
            if (scales_stride) s->rows[r].scales += scales_stride;
        }
        return;
    }
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        i64 n = s->step + r * s->length;
        if (n >= part.outputs) break;
        float bias = m->bias.data ? element(m->bias, part.expert * m->outputs + part.output + n) : 0;
        float *y = m->y + part.token * m->outputs + part.output + n;
        _Pragma("GCC unroll 1") for (i64 t = 0; t < part.tokens; t++, y += m->outputs)
            *y = scale * dots[t][r] + (m->accumulate ? *y + bias : bias);
        if (n + 1 == part.outputs) break;
        s->rows[r].data += m->w.row_stride;
        if (m->w.scales) s->rows[r].scales += m->w.scales_row_stride;
    }
    s->step++;
}
