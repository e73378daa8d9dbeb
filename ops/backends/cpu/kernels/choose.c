// Choosing the keys of sparse attention, as ops/attention/choosing.py defines it. No row is ever sorted.
//
// One kernel scores a token's blocks, with its heads across the lanes. A second finds the least score that is chosen,
// bit by bit, and lists the blocks that reach it. A token's arithmetic is the same in any pass.
#include "flash.h"

#define BLOCKS_PER_TASK (4 * KEYS)

ARGUMENTS(Index,
    Heads keys;
    Pages pages;
    const i64 *positions;  // [tokens], with -1 for padding
    const i64 *firsts;     // [tokens]: the first key of each token's example, or NULL
    i64 tokens, dim, block;
    i64 capacity;  // the most keys that a row can hold
);

INLINE i64 first_key(const Index *x, i64 token) { return x->firsts ? x->firsts[token] : 0; }
INLINE i64 keys_seen(const Index *x, i64 token) {
    return max(0, min(x->positions[token] + 1, x->capacity) - first_key(x, token));
}

static void read_key(const Index *x, i64 token, i64 position, float *out) {
    const char *slot;
    find_slots(&x->pages, &x->keys, token, 0, position, 1, &slot);
    read_words(x->keys.format, (Row){.data = slot}, 0, x->dim, 0, out);
}

ARGUMENTS(BlockMeans,
    Index index;
    const i64 *rope_positions;  // [tokens]
    float *means;               // [tokens, dim]
    i64 *first_positions;       // [tokens]
);

KERNEL(block_means, BlockMeans,
       if_known(is_dense(a->index.keys.format), row_tasks(a->index.tokens, a->index.block * a->index.dim))) {
    const Index *x = &a->index;
    float *key = scratch;
    EACH_ROW(token, task, x->tokens, x->block * x->dim) {
        float *mean = memset(a->means + token * x->dim, 0, x->dim * sizeof(float));
        const i64 seen = keys_seen(x, token);
        const int is_end = seen && seen % x->block == 0;
        a->first_positions[token] = is_end ? a->rope_positions[token] - (x->block - 1) : 0;
        for (i64 position = seen - x->block; is_end && position < seen; position++) {
            read_key(x, token, position, key);
            for (i64 d = 0; d < x->dim; d++) mean[d] += key[d];
        }
        for (i64 d = 0; d < x->dim; d++) mean[d] /= x->block;
    }
}

ARGUMENTS(Choice,
    Index index;
    Heads q, weights;  // float32 [tokens, heads, 1, dim], and [tokens, heads, 1, 1] or NULL for ones
    i64 heads, budget;
    void *ranks;   // int32 [tokens, capacity / block]: the scores, as integers in the same order
    void *chosen;  // int32 [tokens, budget + block - 1]
);

typedef struct {
    Across q[MOST_CHANNELS], products[KEYS];
    float tile[KEYS * MOST_CHANNELS], weights[QUERIES], scores[BLOCKS_PER_TASK];
} Space;
_Static_assert(sizeof(Space) <= SCRATCH_BYTES, "scratch is too small");

INLINE i64 finished_blocks(const Choice *a, i64 token) { return keys_seen(&a->index, token) / a->index.block; }
INLINE int takes_all(const Choice *a, i64 token) { return finished_blocks(a, token) * a->index.block <= a->budget; }
INLINE int32_t *ranks_of(const Choice *a, i64 token) {
    return (int32_t *)a->ranks + token * (a->index.capacity / a->index.block);
}

// NaN counts as infinity.
INLINE int32_t rank_of(float score) {
    int32_t bits;
    score = score == score ? score : INFINITY;
    memcpy(&bits, &score, sizeof bits);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

static i64 scoring_tasks(const Choice *a) {
    i64 blocks = 0;
    for (i64 token = 0; token < a->index.tokens; token++) blocks = max(blocks, finished_blocks(a, token));
    return if_known(is_dense(a->index.keys.format), a->index.tokens * ceil_div(blocks, BLOCKS_PER_TASK));
}

// Up to QUERIES heads from `head`, across the lanes. Returns their number in whole tiles: the spare ones are zeros.
static i64 read_heads(const Choice *a, i64 token, i64 head, Space *s) {
    const i64 count = min(QUERIES, a->heads - head);
    for (i64 h = 0; h < in_tiles(count); h++) {
        const float *q = h < count ? head_at(&a->q, token, head + h, 0) : NULL;
        for (i64 d = 0; d < a->index.dim; d++) s->q[d][h] = q ? q[d] : 0;
        s->weights[h] = q && a->weights.data ? *(float *)head_at(&a->weights, token, head + h, 0) : 1;
    }
    return in_tiles(count);
}

// Adds those heads' part to the scores of `count` blocks, up to KEYS, from block `first`.
static void score_tile(const Index *x, i64 token, i64 first, i64 count, i64 columns, Space *s, float *scores) {
    for (i64 j = 0; j < count; j++)
        read_key(x, token, first_key(x, token) + (first + j + 1) * x->block - 1, s->tile + j * x->dim);
    multiply(&(Product){.rows = count, .columns = columns, .depth = x->dim, .a = s->tile, .a_row = x->dim, .a_step = 1,
                        .b = s->q[0], .b_row = PITCH, .b_panel = TILE_COLUMNS, .c = s->products[0], .c_row = PITCH,
                        .scale = 1});
    for (i64 j = 0; j < count; j++) {
        vec total = {0};
        EACH_VECTOR(h, columns) {
            const vec product = load(s->products[j] + h);
            total = madd(choose(product < 0, splat(0), product), load(s->weights + h), total);
        }
        scores[j] += sum(total);
    }
}

// Tokens vary fastest, so that those of one text find its keys still at hand.
KERNEL(score_blocks, Choice, scoring_tasks(a)) {
    Space *s = scratch;
    const i64 token = task % a->index.tokens;
    const i64 first = task / a->index.tokens * BLOCKS_PER_TASK;
    const i64 count = min(BLOCKS_PER_TASK, finished_blocks(a, token) - first);
    if (count <= 0 || takes_all(a, token)) return;
    memset(s->scores, 0, sizeof s->scores);
    for (i64 head = 0; head < a->heads; head += QUERIES) {
        const i64 columns = read_heads(a, token, head, s);
        for (i64 j = 0; j < count; j += KEYS)
            score_tile(&a->index, token, first + j, min(KEYS, count - j), columns, s, s->scores + j);
    }
    for (i64 j = 0; j < count; j++) ranks_of(a, token)[first + j] = rank_of(s->scores[j]);
}

static i64 count_above(const int32_t *ranks, i64 count, int32_t bound) {
    ivec lanes = {0};
    i64 above = 0, j = 0;
    for (; j + LANES <= count; j += LANES) lanes -= (ivec)load(ranks + j) > bound;
    for (; j < count; j++) above += ranks[j] > bound;
    for (int r = 0; r < LANES; r++) above += lanes[r];
    return above;
}

// The largest rank that `wanted` of them reach.
static int32_t least_chosen(const int32_t *ranks, i64 count, i64 wanted) {
    i64 least = INT32_MIN;
    for (i64 step = (i64)1 << 31; step; step /= 2)
        if (count_above(ranks, count, least + step - 1) >= wanted) least += step;
    return least;
}

KERNEL(list_best_blocks, Choice, a->index.tokens) {
    const i64 token = task, block = a->index.block, first = first_key(&a->index, token);
    const i64 blocks = finished_blocks(a, token), width = a->budget + block - 1;
    int32_t *chosen = (int32_t *)a->chosen + token * width;
    i64 listed = 0, unscored = 0;  // from that key on, all are taken
    if (!takes_all(a, token)) {
        const int32_t *ranks = ranks_of(a, token);
        const int32_t least = least_chosen(ranks, blocks, a->budget / block);
        i64 ties = a->budget / block - count_above(ranks, blocks, least);  // that there is room for
        for (i64 j = 0; j < blocks; j++)
            if (ranks[j] > least || (ranks[j] == least && ties-- > 0))
                for (i64 key = j * block; key < (j + 1) * block; key++) chosen[listed++] = first + key;
        unscored = blocks * block;
    }
    for (i64 key = unscored; key < keys_seen(&a->index, token); key++) chosen[listed++] = first + key;
    while (listed < width) chosen[listed++] = -1;
}
