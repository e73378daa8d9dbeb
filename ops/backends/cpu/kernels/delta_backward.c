// The gated delta rule's gradients. A task takes one key head of one entry, and in turn the value heads that share it.
#include "delta.h"

ARGUMENTS(DeltaBackward,
    Delta delta;
    i64 first_task, tasks;  // this launch's share of batch * key_heads
    float *states;          // [tasks, chunks, key_width, value_width]: room for the state that enters each chunk
    Heads q_grad, k_grad, v_grad, g_grad, beta_grad;  // float32
);

typedef struct {
    Chunk chunk;
    State state_grad, transposed;         // Z; and S or Z transposed
    Rows grad, solved, v_grad;            // G, Y and dV
    Rows q_grad, k_grad, spare, updates_transposed;
    Square score_grads, overlap_grads;  // M and N
    float g_grad[CHUNK], beta_grad[CHUNK];
    float from_state[CHUNK], to_state[CHUNK];  // the gradients of log e and log f
} Backward;

_Static_assert(sizeof(Backward) <= SCRATCH_BYTES, "the scratch space is too small");

static void read_grad(const Delta *a, Backward *s) {
    const Chunk *c = &s->chunk;
    for (i64 i = 0; i < CHUNK; i++) {
        float *row = s->grad + i * c->value_width;
        if (i < c->count && is_real(&a->sequences, c->entry, c->first + i))
            read_head(&a->out, c->entry, c->head, c->first + i, a->value_dim, row);
        else
            memset(row, 0, c->value_width * sizeof(float));
    }
}

// Y, dV and dbeta.
static void solve_back(Backward *s) {
    Chunk *c = &s->chunk;
    const i64 width = c->value_width;
    product(PLAIN, scaled_rows(c, c->k, leaving(c), c->key_width), s->state_grad, CHUNK, c->key_width, width, s->spare);
    product(LEFT_TRANSPOSED | ADDED, c->scores, s->grad, CHUNK, CHUNK, width, s->spare);
    product(LEFT_TRANSPOSED, c->inverse, s->spare, CHUNK, CHUNK, width, s->solved);
    product(PLAIN, c->overlaps, c->updates, CHUNK, CHUNK, width, s->spare);
    for (i64 i = 0; i < CHUNK; i++) {
        const float *solved = s->solved + i * width;
        add_row(c->residual + i * width, -1, width, s->spare + i * width);
        s->beta_grad[i] = -dot(solved, s->spare + i * width, width);
        scale_row(solved, c->beta[i], width, s->v_grad + i * width);
    }
}

// M and N, and the part of dg that comes through D: g[t] is in D[i, j] for j < t <= i.
static void find_square_grads(Backward *s) {
    Chunk *c = &s->chunk;
    transpose_matrix(c->updates, CHUNK, c->value_width, s->updates_transposed);
    product(PLAIN, s->grad, s->updates_transposed, CHUNK, c->value_width, CHUNK, s->score_grads);
    product(PLAIN, s->v_grad, s->updates_transposed, CHUNK, c->value_width, CHUNK, s->overlap_grads);

    float below[CHUNK] = {0};  // each column's sum, from row t down
    for (int t = CHUNK - 1; t >= 0; t--) {
        vec total = {0};
        EACH_VECTOR(j, CHUNK) {
            const i64 place = t * CHUNK + j;
            const ivec is_earlier = lane_numbers() + (int32_t)j < t;
            const vec score_grad = load(s->score_grads + place);
            const vec overlap_grad = choose(is_earlier, -load(s->overlap_grads + place), splat(0));
            const vec terms = score_grad * load(c->scores + place) + overlap_grad * load(c->overlaps + place);
            store(below + j, load(below + j) + terms);
            total += choose(is_earlier, load(below + j), splat(0));
            store(s->score_grads + place, score_grad * load(c->decay + place));
            store(s->overlap_grads + place, overlap_grad * load(c->decay + place));
        }
        s->g_grad[t] = sum(total);
    }
}

// dQ and dK, and the gradients of log e and log f.
static void find_key_grads(Backward *s, const float *state) {
    Chunk *c = &s->chunk;
    const i64 width = c->key_width, value_width = c->value_width;
    transpose_matrix(state, width, value_width, s->transposed);
    product(PLAIN, scaled_rows(c, s->grad, c->entering, value_width), s->transposed, CHUNK, value_width, width,
            s->q_grad);
    product(PLAIN, scaled_rows(c, s->v_grad, c->entering, value_width), s->transposed, CHUNK, value_width, width,
            s->spare);
    transpose_matrix(s->state_grad, width, value_width, s->transposed);
    product(PLAIN, scaled_rows(c, c->updates, leaving(c), value_width), s->transposed, CHUNK, value_width, width,
            s->k_grad);
    for (i64 i = 0; i < CHUNK; i++) {
        const i64 row = i * width;
        s->from_state[i] = dot(c->q + row, s->q_grad + row, width) - dot(c->k + row, s->spare + row, width);
        s->to_state[i] = dot(c->k + row, s->k_grad + row, width);
        add_row(s->spare + row, -1, width, s->k_grad + row);
    }
    product(ADDED, s->score_grads, c->k, CHUNK, CHUNK, width, s->q_grad);
    product(ADDED, s->overlap_grads, c->k, CHUNK, CHUNK, width, s->k_grad);
    product(LEFT_TRANSPOSED | ADDED, s->overlap_grads, c->k, CHUNK, CHUNK, width, s->k_grad);
    product(LEFT_TRANSPOSED | ADDED, s->score_grads, c->q, CHUNK, CHUNK, width, s->k_grad);
}

// g[t] is in e[i] for i >= t, and in f[j] for j < t. The last e also scales the state.
static void finish_decay_grads(Backward *s, const float *state) {
    const Chunk *c = &s->chunk;
    float later = kept(c) * dot(state, s->state_grad, c->key_width * c->value_width);
    for (int t = CHUNK - 1; t >= 0; t--) {
        later += s->from_state[t];
        s->g_grad[t] += later;
    }
    float earlier = 0;
    for (int t = 0; t < CHUNK; t++) {
        s->g_grad[t] += earlier;
        earlier += s->to_state[t];
    }
}

// Z becomes dS.
static void retreat_state(Backward *s) {
    Chunk *c = &s->chunk;
    const i64 width = c->key_width, value_width = c->value_width;
    float negated[CHUNK];
    for (int i = 0; i < CHUNK; i++) negated[i] = -c->entering[i];
    scale_row(s->state_grad, kept(c), width * value_width, s->state_grad);
    const int how = LEFT_TRANSPOSED | ADDED;
    product(how, scaled_rows(c, c->q, c->entering, width), s->grad, width, CHUNK, value_width, s->state_grad);
    product(how, scaled_rows(c, c->k, negated, width), s->v_grad, width, CHUNK, value_width, s->state_grad);
}

// Take the gradient of q or k back through `normalize`, and write it, or add it to what the earlier heads gave.
static void write_key_grad(const Delta *a, const Chunk *c, const float *x, float length, float inverse_norm,
                           float *grad,
                           float *out) {
    const i64 width = c->key_width;
    if (a->normalize) {
        add_row(x, -dot(x, grad, width) / (length * length), width, grad);
        scale_row(grad, inverse_norm * length, width, grad);
    }
    const int is_first = c->head % (a->heads / a->key_heads) == 0;
    EACH_VECTOR(i, a->key_dim) {
        const i64 left = a->key_dim - i;
        store_some(out + i, left, load(grad + i) + (is_first ? splat(0) : load_some(out + i, left, 0)));
    }
}

static void write_grads(const DeltaBackward *b, Backward *s) {
    const Delta *a = &b->delta;
    const Chunk *c = &s->chunk;
    const i64 key_head = key_head_of(a, c->head);
    for (i64 i = 0; i < c->count; i++) {
        const i64 token = c->first + i;
        const i64 row = i * c->key_width;
        float *q_grad = head_at(&b->q_grad, c->entry, key_head, token);
        float *k_grad = head_at(&b->k_grad, c->entry, key_head, token);
        write_key_grad(a, c, c->q + row, query_scale(a), c->q_inverse_norm[i], s->q_grad + row, q_grad);
        write_key_grad(a, c, c->k + row, 1, c->k_inverse_norm[i], s->k_grad + row, k_grad);
        memcpy(head_at(&b->v_grad, c->entry, c->head, token), s->v_grad + i * c->value_width,
               a->value_dim * sizeof(float));
        float *g_grad = head_at(&b->g_grad, c->entry, c->head, token);
        *g_grad = is_real(&a->sequences, c->entry, token) ? s->g_grad[i] : 0;
        *(float *)head_at(&b->beta_grad, c->entry, c->head, token) = s->beta_grad[i];
    }
}

static void differentiate_head(const DeltaBackward *b, i64 entry, i64 head, float *states, Backward *s) {
    const Delta *a = &b->delta;
    Chunk *c = &s->chunk;
    const i64 chunks = ceil_div(a->sequences.length, CHUNK);
    const i64 size = in_tiles(a->key_dim) * in_tiles(a->value_dim);
    memset(states, 0, size * sizeof(float));
    for (i64 chunk = 0; chunk + 1 < chunks; chunk++) {
        prepare_chunk(a, entry, head, chunk * CHUNK, c);
        find_updates(c, states + chunk * size);
        advance_state(c, states + chunk * size, states + (chunk + 1) * size);
    }

    memset(s->state_grad, 0, size * sizeof(float));
    for (i64 chunk = chunks - 1; chunk >= 0; chunk--) {
        const float *state = states + chunk * size;
        prepare_chunk(a, entry, head, chunk * CHUNK, c);
        find_chunk_scores(c);
        find_updates(c, state);
        read_grad(a, s);
        solve_back(s);
        find_square_grads(s);
        find_key_grads(s, state);
        finish_decay_grads(s, state);
        retreat_state(s);
        write_grads(b, s);
    }
}

KERNEL(gated_delta_backward, DeltaBackward, delta_tasks(&a->delta, a->delta.sequences.length ? a->tasks : 0)) {
    const Delta *d = &a->delta;
    const i64 entry = (a->first_task + task) / d->key_heads;
    const i64 key_head = (a->first_task + task) % d->key_heads;
    const i64 group = d->heads / d->key_heads;
    const i64 state_size = in_tiles(d->key_dim) * in_tiles(d->value_dim);
    float *states = a->states + task * ceil_div(d->sequences.length, CHUNK) * state_size;
    for (i64 head = key_head * group; head < (key_head + 1) * group; head++)
        differentiate_head(a, entry, head, states, scratch);
}
