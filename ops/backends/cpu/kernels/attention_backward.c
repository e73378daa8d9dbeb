// Flash attention's backward pass. With weights P = e^(scores - lse), and delta = grad · out for each query:
//   dscores = P * (grad · v - delta) * scale,   dq = dscores @ k,   dk = dscores.T @ q,   dv = P.T @ grad
#include "flash.h"

ARGUMENTS(AttentionBackward,
    Attention attention;
    const float *lse;  // [batch, heads, length]
    Heads grad, dq;
    float *dk, *dv;  // [batch, heads, keys, channels in whole tiles]: one for each query head, to be added up
);

INLINE i64 row_pitch(i64 dim) { return in_tiles(dim) + 16; }

typedef struct {
    Across q[MOST_CHANNELS], grad[MOST_CHANNELS], dq[MOST_CHANNELS];
    float q_rows[QUERIES * (MOST_CHANNELS + 16)], grad_rows[QUERIES * (MOST_CHANNELS + 16)];
    Across weights[KEYS], dscores[KEYS];
    float tile[KEYS * MOST_CHANNELS];
    float lse[QUERIES], delta[QUERIES];
} Space;
_Static_assert(sizeof(Space) <= SCRATCH_BYTES, "scratch is too small");

// rows[word of queries, channel]
static void read_rows(const Block *b, const Heads *source, i64 dim, float *rows) {
    for (i64 i = 0; i < b->count; i++) {
        float *row = rows + i * row_pitch(dim);
        memset(row + dim, 0, (in_tiles(dim) - dim) * sizeof(float));
        memcpy(row, head_at(source, b->batch, b->head[i], b->query[i]), dim * sizeof(float));
    }
    if (b->a->pairs) pair_up_rows(rows, b->count, in_tiles(dim), row_pitch(dim));
}

static float find_delta(const AttentionBackward *a, const Block *b, i64 i) {
    const float *grad = head_at(&a->grad, b->batch, b->head[i], b->query[i]);
    const float *out = head_at(&a->attention.out, b->batch, b->head[i], b->query[i]);
    const i64 dim = a->attention.value_dim;
    vec total = {0};
    EACH_VECTOR(d, dim) total = madd(load_some(grad + d, dim - d, 0), load_some(out + d, dim - d, 0), total);
    return sum(total);
}

// On entry `weights` holds the scores, and `dscores` holds grad · v.
static void softmax_backward(const Block *b, i64 keys, Space *s) {
    const float scale = b->a->scale, cap = b->a->softcap;
    for (i64 j = 0; j < keys; j++) {
        EACH_VECTOR(i, b->columns) {
            vec scores = load(s->weights[j] + i);
            vec weights = exponential(scores - load(s->lse + i));
            vec dscores = weights * (load(s->dscores[j] + i) - load(s->delta + i)) * scale;
            if (cap) dscores *= cap_slope(scores, cap);
            store(s->weights[j] + i, weights);
            store(s->dscores[j] + i, choose(scores == -INFINITY, splat(0), dscores));
        }
    }
}

// out[key, :] += the sum over queries of weights[key, query] * rows[query, :]. `tile` is working space.
static void add_to_keys(const Block *b, Across *weights, i64 keys, const float *rows, i64 dim, float *tile,
                        float *out) {
    const int pairs = b->a->pairs;
    for (i64 j = 0; pairs && j < keys; j++)
        read_words(F32, (Row){.data = (char *)weights[j]}, 0, b->count, pairs, tile + j * PITCH);
    Product p = {
        .rows = keys, .columns = in_tiles(dim), .depth = words_of(b->count, pairs), .pairs = pairs,
        .a = pairs ? tile : weights[0], .a_row = PITCH, .a_step = 1,
        .b = rows, .b_row = row_pitch(dim), .b_panel = TILE_COLUMNS,
        .c = out, .c_row = in_tiles(dim),
        .scale = 1, .accumulate = 1,
    };
    multiply(&p);
}

// lse, dk and dv are those of the block's head.
static void block_backward(const AttentionBackward *a, const Block *b, const float *lse, float *dk, float *dv,
                           Space *s) {
    const Attention *at = &a->attention;
    read_across(b, &at->q, at->dim, at->pairs, s->q);
    read_rows(b, &at->q, at->dim, s->q_rows);
    read_across(b, &a->grad, at->value_dim, at->pairs, s->grad);
    read_rows(b, &a->grad, at->value_dim, s->grad_rows);
    for (i64 i = 0; i < b->columns; i++) {
        s->lse[i] = lse[b->query[i]];
        s->delta[i] = find_delta(a, b, i);
    }
    memset(s->dq, 0, in_tiles(at->dim) * sizeof(Across));

    for (i64 key = b->any.first; key <= b->any.last; key += KEYS) {
        const Keys keys = keys_from(b, key);
        dot_with_keys(b, &at->v, at->value_dim, keys, s->grad, 1, s->tile, s->dscores);
        find_scores(b, keys, s->q, s->tile, s->weights);
        softmax_backward(b, keys.count, s);
        add_to_keys(b, s->weights, keys.count, s->grad_rows, at->value_dim, s->tile,
                    dv + key * in_tiles(at->value_dim));
        add_to_keys(b, s->dscores, keys.count, s->q_rows, at->dim, s->tile, dk + key * in_tiles(at->dim));
        add_weighted(b, &at->k, at->dim, keys, s->dscores, s->tile, s->dq);
    }
    write_across(b, &a->dq, at->dim, s->dq);
}

// A task is one query head of one batch entry.
KERNEL(attention_backward, AttentionBackward, attention_tasks(&a->attention, a->attention.batch * a->attention.heads)) {
    const Attention *at = &a->attention;
    if (!at->keys) return;
    const i64 dk_size = at->keys * in_tiles(at->dim);
    const i64 dv_size = at->keys * in_tiles(at->value_dim);
    float *dk = memset(a->dk + task * dk_size, 0, dk_size * sizeof(float));
    float *dv = memset(a->dv + task * dv_size, 0, dv_size * sizeof(float));
    for (i64 query = 0; query < at->length; query += QUERIES) {
        Block b;
        find_block(at, task / at->heads, task % at->heads, 1, query, &b);
        block_backward(a, &b, a->lse + task * at->length, dk, dv, scratch);
    }
}
