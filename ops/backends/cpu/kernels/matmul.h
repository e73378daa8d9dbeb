// y = scale * x @ W.T + bias, for one matrix or for rows grouped by expert: the arguments, and their tasks.
#pragma once
#include "dots.h"

ARGUMENTS(Matmul,
    Matrix w;
    i64 transposed;  // stored rows run along the outputs, not the inputs
    i64 tokens, inputs, outputs;
    const i64 *offsets;  // [experts + 1], or NULL
    i64 experts;
    Dense bias;
    double scale;
    i64 accumulate;  // add to y
    float *y;        // [tokens, outputs]
    i64 task_tokens, task_outputs;
);

// One task's share of y.
typedef struct {
    i64 expert;
    i64 token, tokens;    // the first, and how many
    i64 output, outputs;  // likewise
    i64 expert_tokens;    // chooses the method, which so never depends on the division
} Part;

INLINE i64 first_token(const Matmul *m, i64 expert) { return m->offsets ? m->offsets[expert] : expert * m->tokens; }

INLINE i64 expert_tasks(const Matmul *m, i64 expert) {
    i64 tokens = first_token(m, expert + 1) - first_token(m, expert);
    return tokens ? ceil_div(tokens, m->task_tokens) * ceil_div(m->outputs, m->task_outputs) : 0;
}

static inline i64 matmul_tasks(const Matmul *m) {
    if (!(is_dense(m->w.format) || is_packed(m->w.format)) || !is_dense(m->bias.format)) return UNKNOWN_FORMAT;
    i64 tasks = 0;
    for (i64 expert = 0; expert < m->experts; expert++) tasks += expert_tasks(m, expert);
    return tasks;
}

static inline Part part_of(const Matmul *m, i64 task) {
    Part part = {0};
    for (; task >= expert_tasks(m, part.expert); part.expert++) task -= expert_tasks(m, part.expert);
    i64 first = first_token(m, part.expert);
    i64 stop = first_token(m, part.expert + 1);
    i64 across = ceil_div(m->outputs, m->task_outputs);
    part.token = first + task / across * m->task_tokens;
    part.tokens = min(m->task_tokens, stop - part.token);
    part.output = task % across * m->task_outputs;
    part.outputs = min(m->task_outputs, m->outputs - part.output);
    part.expert_tokens = stop - first;
    return part;
}

// What up to LANES outputs of a token start from: the bias, and y itself if it is added to.
INLINE vec initial_outputs(const Matmul *m, i64 expert, i64 token, i64 output, i64 count) {
    vec initial = m->accumulate ? load_some(m->y + token * m->outputs + output, count, 0) : splat(0);
    if (m->bias.data) initial += load_dense_some(m->bias.format, m->bias.data, expert * m->outputs + output, count);
    return initial;
}

// For dot products: step i takes row i of each quarter of the part. A quarter that has run out stays on its last row.
typedef struct {
    i64 step, length;
    i64 plain_steps;  // decoding's usual case, worth a short cut: nothing to add, and no quarter at its end
    Row rows[STREAMS];
} Streams;

INLINE Streams streams_of(const Matmul *m, Part part) {
    Streams s = {.length = ceil_div(part.outputs, STREAMS)};
    if (!m->bias.data && !m->accumulate) s.plain_steps = part.outputs - (STREAMS - 1) * s.length - 1;
    for (int r = 0; r < STREAMS; r++)
        s.rows[r] = row_of(&m->w, part.expert, part.output + min(r * s.length, part.outputs - 1));
    return s;
}

INLINE void next_row(const Matrix *w, Row *row) {
    row->data += w->row_stride;
    if (w->scales) row->scales += w->scales_row_stride;
}

// Writes this step's results, and moves on.
INLINE void advance(const Matmul *m, Part part, Streams *s, Dots *dots) {
    const float scale = m->scale;
    float *y = m->y + part.token * m->outputs + part.output;
    if (s->step < s->plain_steps) {
        NOT_UNROLLED for (i64 t = 0; t < part.tokens; t++)
            UNROLLED for (int r = 0; r < STREAMS; r++) y[t * m->outputs + s->step + r * s->length] = scale * dots[t][r];
        UNROLLED for (int r = 0; r < STREAMS; r++) next_row(&m->w, &s->rows[r]);
        s->step++;
        return;
    }
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        i64 n = s->step + r * s->length;
        if (n >= part.outputs) break;
        float bias = m->bias.data ? element(m->bias, part.expert * m->outputs + part.output + n) : 0;
        NOT_UNROLLED for (i64 t = 0; t < part.tokens; t++) {
            float *out = y + t * m->outputs + n;
            *out = scale * dots[t][r] + (m->accumulate ? *out + bias : bias);
        }
        if (n + 1 < part.outputs) next_row(&m->w, &s->rows[r]);
    }
    s->step++;
}
