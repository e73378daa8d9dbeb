// The gated delta rule. ops/backends/portable/delta.py has the equations, whose letters the comments here use.
#pragma once
#include "recurrence.h"
#include "tiles.h"

#define CHUNK 32         // tokens
#define WIDEST_HEAD 256  // what the scratch space holds

ARGUMENTS(Delta,
    Sequences sequences;  // a state is [heads, key_dim, value_dim]
    Heads q, k, v;
    Heads g, beta;  // float32, with one channel
    i64 key_heads, heads, key_dim, value_dim;
    i64 normalize;
    double eps;  // of that norm
    Heads out;   // float32; in the backward pass, its gradient
);

INLINE i64 delta_tasks(const Delta *a, i64 tasks) {
    return if_known(is_dense(a->q.format) && is_dense(a->k.format) && is_dense(a->v.format), tasks);
}

INLINE i64 key_head_of(const Delta *a, i64 head) { return head / (a->heads / a->key_heads); }
INLINE float scalar_at(const Heads *h, i64 entry, i64 head, i64 token) {
    return *(float *)head_at(h, entry, head, token);
}
INLINE float query_scale(const Delta *a) { return a->normalize ? 1 / sqrtf(a->key_dim) : 1; }

// Rows in the scratch space are padded with zeros to whole tiles.

INLINE float dot(const float *x, const float *y, i64 width) {
    vec total = {0};
    EACH_VECTOR(i, width) total = madd(load(x + i), load(y + i), total);
    return sum(total);
}

INLINE void scale_row(const float *x, float factor, i64 width, float *out) {
    EACH_VECTOR(i, width) store(out + i, load(x + i) * factor);
}

INLINE void add_row(const float *x, float factor, i64 width, float *out) {
    EACH_VECTOR(i, width) store(out + i, madd(load(x + i), splat(factor), load(out + i)));
}

INLINE void read_head(const Heads *h, i64 entry, i64 head, i64 token, i64 dim, float *out) {
    memset(out + dim, 0, (in_tiles(dim) - dim) * sizeof(float));
    widen_row(h->format, (Row){.data = head_at(h, entry, head, token)}, 0, dim, out);
}

// If the rule normalises, make q or k as long as `length`. Returns the inverse of the norm that it had.
INLINE float normalize(const Delta *a, float *x, float length) {
    if (!a->normalize) return 1;
    const i64 width = in_tiles(a->key_dim);
    const float inverse_norm = 1 / sqrtf(dot(x, x, width) + (float)a->eps);
    scale_row(x, inverse_norm * length, width, x);
    return inverse_norm;
}

typedef float Rows[CHUNK * WIDEST_HEAD];         // [CHUNK, key_width or value_width], or its transpose
typedef float Square[CHUNK * CHUNK];             // token by token
typedef float State[WIDEST_HEAD * WIDEST_HEAD];  // [key_width, value_width], or its transpose

// One head's chunk. Padding, and places past the last token, hold zeros.
typedef struct {
    Rows q, k, v, k_transposed;
    Square decay, overlaps, inverse, scores;  // D, B, (I + beta B)^-1 and P
    Rows recalled, residual, updates;         // K S, R and U
    Rows scaled;                              // for a moment, any rows times a factor each
    float beta[CHUNK], entering[CHUNK];       // e
    float q_inverse_norm[CHUNK], k_inverse_norm[CHUNK];
    i64 key_width, value_width;
    i64 entry, head, first, count;  // the tokens
} __attribute__((aligned(64))) Chunk;

INLINE const float *leaving(const Chunk *c) { return c->decay + (CHUNK - 1) * CHUNK; }  // f
INLINE float kept(const Chunk *c) { return c->entering[CHUNK - 1]; }

// Read the tokens from `first` on, and find all that does not depend on the state, but for P.
void prepare_chunk(const Delta *a, i64 entry, i64 head, i64 first, Chunk *c);
void find_chunk_scores(Chunk *c);
void find_updates(Chunk *c, const float *state);
void advance_state(Chunk *c, const float *state, float *next);  // the two may be one

// c->scaled = each of x's rows times its factor.
const float *scaled_rows(Chunk *c, const float *x, const float *factors, i64 width);
void transpose_matrix(const float *x, i64 rows, i64 columns, float *out);

enum { PLAIN = 0, LEFT_TRANSPOSED = 1, ADDED = 2 };

// out [rows, columns] = left [rows, depth] @ right [depth, columns], all contiguous.
INLINE void product(int how, const float *left, const float *right, i64 rows, i64 depth, i64 columns, float *out) {
    multiply(&(Product){
        .rows = rows,
        .columns = columns,
        .depth = depth,
        .a = left,
        .a_row = how & LEFT_TRANSPOSED ? 1 : depth,
        .a_step = how & LEFT_TRANSPOSED ? rows : 1,
        .b = right,
        .b_row = columns,
        .b_panel = TILE_COLUMNS,
        .c = out,
        .c_row = columns,
        .scale = 1,
        .accumulate = how & ADDED,
    });
}
