// The gated delta rule's forward pass: a chunk of tokens at a time, or one token for a decode step.
#include "delta.h"

#define LEAST_LOG_DECAY (-40)  // below this a decay counts as 0, since subnormal products would be slow

EXPORT const i64 delta_chunk = CHUNK;
EXPORT const i64 delta_widest_head = WIDEST_HEAD;

void transpose_matrix(const float *x, i64 rows, i64 columns, float *out) {
    EACH_VECTOR(row, rows) {
        EACH_VECTOR(column, columns) {
            vec block[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) block[i] = load(x + (row + i) * columns + column);
            transpose(block);
            UNROLLED for (int i = 0; i < LANES; i++) store(out + (column + i) * rows + row, block[i]);
        }
    }
}

const float *scaled_rows(Chunk *c, const float *x, const float *factors, i64 width) {
    for (i64 i = 0; i < CHUNK; i++) scale_row(x + i * width, factors[i], width, c->scaled + i * width);
    return c->scaled;
}

static void prefetch_head(const Heads *h, i64 entry, i64 head, i64 token, i64 dim) {
    const char *data = head_at(h, entry, head, token);
    for (i64 byte = 0; byte < dim * element_bytes(h->format); byte += 64) __builtin_prefetch(data + byte, 0, 2);
}

// Returns the token's g.
static float read_token(const Delta *a, Chunk *c, i64 i) {
    const i64 token = c->first + i;
    const i64 key_head = key_head_of(a, c->head);
    float *q = c->q + i * c->key_width;
    float *k = c->k + i * c->key_width;
    float *v = c->v + i * c->value_width;
    if (i >= c->count || !is_real(&a->sequences, c->entry, token)) {
        memset(q, 0, c->key_width * sizeof(float));
        memset(k, 0, c->key_width * sizeof(float));
        memset(v, 0, c->value_width * sizeof(float));
        c->beta[i] = c->q_inverse_norm[i] = c->k_inverse_norm[i] = 0;
        return 0;
    }
    if (token + CHUNK < a->sequences.length) {
        prefetch_head(&a->q, c->entry, key_head, token + CHUNK, a->key_dim);
        prefetch_head(&a->k, c->entry, key_head, token + CHUNK, a->key_dim);
        prefetch_head(&a->v, c->entry, c->head, token + CHUNK, a->value_dim);
    }
    read_head(&a->q, c->entry, key_head, token, a->key_dim, q);
    read_head(&a->k, c->entry, key_head, token, a->key_dim, k);
    read_head(&a->v, c->entry, c->head, token, a->value_dim, v);
    c->q_inverse_norm[i] = normalize(a, q, query_scale(a));
    c->k_inverse_norm[i] = normalize(a, k, 1);
    c->beta[i] = scalar_at(&a->beta, c->entry, c->head, token);
    return scalar_at(&a->g, c->entry, c->head, token);
}

INLINE vec decay_of(vec log_decay) { return choose(log_decay < LEAST_LOG_DECAY, splat(0), exponential(log_decay)); }

// Each stretch of g is summed by itself: a difference of running sums would lose the small terms to the large.
static void find_decays(Chunk *c, const float *g) {
    EACH_VECTOR(j, CHUNK) {
        const ivec columns = lane_numbers() + (int32_t)j;
        vec stretch = {0};
        for (int i = 0; i < CHUNK; i++) {
            stretch = choose(columns < i, stretch + g[i], splat(0));
            store(c->decay + i * CHUNK + j, choose(columns <= i, decay_of(stretch), splat(0)));
        }
    }
    float total = 0;
    for (int i = 0; i < CHUNK; i++) c->entering[i] = total += g[i];
    EACH_VECTOR(i, CHUNK) store(c->entering + i, decay_of(load(c->entering + i)));
}

// By substitution, a row at a time.
static void find_inverse(Chunk *c) {
    for (int i = 0; i < CHUNK; i++) {
        vec sums[1][CHUNK / LANES];
        CLEAR(sums, 1, CHUNK / LANES);
        for (int j = 0; j < i; j++) {
            const vec overlap = splat(c->overlaps[i * CHUNK + j]);
            UNROLLED for (int n = 0; n < CHUNK / LANES; n++)
                sums[0][n] = madd(overlap, load(c->inverse + j * CHUNK + n * LANES), sums[0][n]);
        }
        UNROLLED for (int n = 0; n < CHUNK / LANES; n++) {
            const vec row = sums[0][n] * -c->beta[i];
            store(c->inverse + i * CHUNK + n * LANES, choose(magnitude(row) < 0x1p-60f, splat(0), row));
        }
        c->inverse[i * CHUNK + i] = 1;
    }
}

static void decayed_products(Chunk *c, const float *x, float *out) {
    product(PLAIN, x, c->k_transposed, CHUNK, c->key_width, CHUNK, out);
    EACH_VECTOR(i, CHUNK * CHUNK) store(out + i, load(out + i) * load(c->decay + i));
}

void prepare_chunk(const Delta *a, i64 entry, i64 head, i64 first, Chunk *c) {
    c->key_width = in_tiles(a->key_dim);
    c->value_width = in_tiles(a->value_dim);
    c->entry = entry;
    c->head = head;
    c->first = first;
    c->count = min(CHUNK, a->sequences.length - first);
    float g[CHUNK];
    for (i64 i = 0; i < CHUNK; i++) {
        g[i] = read_token(a, c, i);
        if (i < c->count && begins_example(&a->sequences, entry, first + i)) g[i] = -INFINITY;
    }
    find_decays(c, g);
    transpose_matrix(c->k, CHUNK, c->key_width, c->k_transposed);
    decayed_products(c, c->k, c->overlaps);
    for (int i = 0; i < CHUNK; i++) c->overlaps[i * CHUNK + i] = 0;
    find_inverse(c);
}

void find_chunk_scores(Chunk *c) { decayed_products(c, c->q, c->scores); }

void find_updates(Chunk *c, const float *state) {
    const i64 width = c->value_width;
    product(PLAIN, c->k, state, CHUNK, c->key_width, width, c->recalled);
    memcpy(c->residual, c->v, CHUNK * width * sizeof(float));
    for (i64 i = 0; i < CHUNK; i++) add_row(c->recalled + i * width, -c->entering[i], width, c->residual + i * width);
    product(PLAIN, c->inverse, scaled_rows(c, c->residual, c->beta, width), CHUNK, CHUNK, width, c->updates);
}

void advance_state(Chunk *c, const float *state, float *next) {
    scale_row(state, kept(c), c->key_width * c->value_width, next);
    const float *writers = scaled_rows(c, c->k, leaving(c), c->key_width);
    product(LEFT_TRANSPOSED | ADDED, writers, c->updates, c->key_width, CHUNK, c->value_width, next);
}

typedef struct {
    Chunk chunk;
    State state;
    Rows out;
} Forward;

INLINE Slots head_slots(const Delta *a, i64 entry, i64 head) {
    const i64 size = a->key_dim * a->value_dim;
    return slots_of(&a->sequences, entry, a->heads * size, head * size);
}

static void run_chunks(const Delta *a, i64 entry, i64 head, Forward *s) {
    Chunk *c = &s->chunk;
    const Slots slots = head_slots(a, entry, head);
    const i64 key_width = in_tiles(a->key_dim);
    const i64 width = in_tiles(a->value_dim);
    const i64 row_bytes = a->value_dim * sizeof(float);
    memset(s->state, 0, key_width * width * sizeof(float));
    for (i64 i = 0; slots.before && i < a->key_dim; i++)
        memcpy(s->state + i * width, slots.before + i * a->value_dim, row_bytes);

    for (i64 first = 0; first < a->sequences.length; first += CHUNK) {
        prepare_chunk(a, entry, head, first, c);
        find_chunk_scores(c);
        find_updates(c, s->state);
        product(PLAIN, scaled_rows(c, c->q, c->entering, key_width), s->state, c->count, key_width, width, s->out);
        product(ADDED, c->scores, c->updates, c->count, CHUNK, width, s->out);
        for (i64 i = 0; i < c->count; i++)
            memcpy(head_at(&a->out, entry, head, first + i), s->out + i * width, row_bytes);
        advance_state(c, s->state, s->state);
    }

    for (i64 i = 0; slots.after && i < a->key_dim; i++)
        memcpy(slots.after + i * a->value_dim, s->state + i * width, row_bytes);
}

KERNEL(gated_delta, Delta, delta_tasks(a, a->sequences.batch * a->heads)) {
    EACH_ENTRY_IN_ROW(entry, &a->sequences, task / a->heads) run_chunks(a, entry, task % a->heads, scratch);
}

#define STEP_VECTORS 8  // of a state's columns, whose sums stay in registers

typedef struct {
    float q[WIDEST_HEAD], k[WIDEST_HEAD], v[WIDEST_HEAD];
    float decay, beta;
} Token;

// Each column of the state evolves by itself. This takes `count` of them, which fill all but the last of `vectors`.
INLINE void step_columns(const int vectors, const Delta *a, const Token *t, Slots slots, i64 first, i64 count,
                         float *out) {
    const i64 key_dim = a->key_dim, value_dim = a->value_dim;
    const vec decay = splat(t->decay);
    vec sums[1][STEP_VECTORS], updates[STEP_VECTORS];
    CLEAR(sums, 1, vectors);
    for (i64 i = 0; i < key_dim; i++) {
        UNROLLED for (int n = 0; n < vectors; n++) {
            const i64 place = i * value_dim + first + n * LANES;
            if (n * LANES % 16 == 0) __builtin_prefetch(slots.after + place, 1, 2);
            sums[0][n] = madd(splat(t->k[i]), load_some(slots.before + place, count - n * LANES, 0), sums[0][n]);
        }
    }
    UNROLLED for (int n = 0; n < vectors; n++)
        updates[n] = t->beta * (load(t->v + first + n * LANES) - decay * sums[0][n]);

    CLEAR(sums, 1, vectors);
    for (i64 i = 0; i < key_dim; i++) {
        const vec k = splat(t->k[i]), q = splat(t->q[i]);
        UNROLLED for (int n = 0; n < vectors; n++) {
            const i64 place = i * value_dim + first + n * LANES;
            const vec state = madd(k, updates[n], decay * load_some(slots.before + place, count - n * LANES, 0));
            store_some(slots.after + place, count - n * LANES, state);
            sums[0][n] = madd(q, state, sums[0][n]);
        }
    }
    UNROLLED for (int n = 0; n < vectors; n++) store_some(out + first + n * LANES, count - n * LANES, sums[0][n]);
}

static void run_step(const Delta *a, i64 entry, i64 head, Token *t) {
    Slots slots = head_slots(a, entry, head);
    float *out = head_at(&a->out, entry, head, 0);
    if (!slots.after) {
        memset(out, 0, a->value_dim * sizeof(float));
        return;
    }
    if (!slots.before) slots.before = memset(slots.after, 0, a->key_dim * a->value_dim * sizeof(float));
    read_head(&a->q, entry, key_head_of(a, head), 0, a->key_dim, t->q);
    read_head(&a->k, entry, key_head_of(a, head), 0, a->key_dim, t->k);
    read_head(&a->v, entry, head, 0, a->value_dim, t->v);
    normalize(a, t->q, query_scale(a));
    normalize(a, t->k, 1);
    t->decay = decay_of(splat(scalar_at(&a->g, entry, head, 0)))[0];
    t->beta = scalar_at(&a->beta, entry, head, 0);

    const i64 wide = STEP_VECTORS * LANES;
    i64 first = 0;
    for (; first + wide <= a->value_dim; first += wide) step_columns(STEP_VECTORS, a, t, slots, first, wide, out);
    for (; first < a->value_dim; first += LANES) step_columns(1, a, t, slots, first, a->value_dim - first, out);
}

// Entries of length 1, with a ring.
KERNEL(gated_delta_step, Delta, delta_tasks(a, a->sequences.batch * a->heads)) {
    EACH_ENTRY_IN_ROW(entry, &a->sequences, task / a->heads) run_step(a, entry, task % a->heads, scratch);
}
