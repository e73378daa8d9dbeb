#include "flash.h"

EXPORT const i64 most_channels = MOST_CHANNELS;

void find_block(const Attention *a, i64 batch, i64 head, i64 heads, i64 first_row, Block *b) {
    b->a = a;
    b->batch = batch;
    b->kv_head = head / (a->heads / a->kv_heads);
    b->count = min(QUERIES, a->length * heads - first_row);
    b->columns = in_tiles(b->count);
    b->any = (Span){INT64_MAX, -1};
    b->all = (Span){0, INT64_MAX};
    for (i64 i = 0; i < b->columns; i++) {
        i64 row = first_row + min(i, b->count - 1);  // spare columns repeat the last query
        b->head[i] = head + row % heads;
        b->query[i] = row / heads;
        Span span = span_of(a, batch, b->query[i]);
        b->spans[i] = span;
        b->all = (Span){max(b->all.first, span.first), min(b->all.last, span.last)};
        if (span.first <= span.last) b->any = (Span){min(b->any.first, span.first), max(b->any.last, span.last)};
    }
    b->any.first = max(b->any.first, b->any.last + 1 - a->keys);
}

INLINE float *query_row(const Block *b, const Heads *heads, i64 i) {
    return head_at(heads, b->batch, b->head[i], b->query[i]);
}

// LANES words of a row, from `word`, and zeros past its end.
INLINE vec load_words(const float *row, i64 dim, i64 word, int pairs) {
    return pairs ? load_pairs(F32, (const char *)row, 2 * word, dim - 2 * word) : load_some(row + word, dim - word, 0);
}

void read_across(const Block *b, const Heads *source, i64 dim, int pairs, Across *across) {
    EACH_VECTOR(i, b->columns) {
        const float *rows[LANES];
        for (int r = 0; r < LANES; r++) rows[r] = query_row(b, source, i + r);
        EACH_VECTOR(word, words_of(dim, pairs)) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = load_words(rows[r], dim, word, pairs);
            transpose(square);
            UNROLLED for (int r = 0; r < LANES; r++) store(across[word + r] + i, square[r]);
        }
    }
}

void write_across(const Block *b, const Heads *target, i64 dim, Across *across) {
    EACH_VECTOR(i, b->count) {
        EACH_VECTOR(d, dim) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = load(across[d + r] + i);
            transpose(square);
            for (i64 r = 0; r < min(LANES, b->count - i); r++)
                store_some(query_row(b, target, i + r) + d, dim - d, square[r]);
        }
    }
}

void pair_up_rows(float *rows, i64 count, i64 width, i64 pitch) {
    for (i64 j = 0; j < count; j += 2) {
        const float *second = j + 1 < count ? rows + (j + 1) * pitch : NULL;
        zip_rows(F32, rows + j * pitch, second, width, rows + j / 2 * pitch, TILE_COLUMNS);
    }
}

INLINE int is_padding(const Attention *a, i64 batch, i64 key) { return a->mask && !a->mask[batch * a->keys + key]; }

// Where each key's row is stored. Padding gets NULL, and reads as zeros whatever it holds.
static void find_rows(const Block *b, const Heads *source, Keys keys, const char **rows) {
    const Attention *a = b->a;
    find_keys(a, source, b->batch, b->kv_head, keys.first, keys.count, rows);
    for (i64 j = 0; a->mask && j < keys.count; j++)
        if (is_padding(a, b->batch, keys.first + j)) rows[j] = NULL;
}

INLINE void prefetch_ahead(const Heads *source, const char *row, i64 dim) {
    for (i64 line = 0; row && line < dim * element_bytes(source->format); line += 64)
        __builtin_prefetch(row + 8 * source->position_stride + line);
}

// tile[key, word of channels]
static void read_tile(const Block *b, const Heads *source, i64 dim, Keys keys, float *tile) {
    const i64 words = words_of(dim, b->a->pairs);
    const char *rows[KEYS];
    find_rows(b, source, keys, rows);
    for (i64 j = 0; j < keys.count; j++) {
        prefetch_ahead(source, rows[j], dim);
        if (rows[j]) read_words(source->format, (Row){.data = rows[j]}, 0, dim, b->a->pairs, tile + j * words);
        else memset(tile + j * words, 0, words * sizeof(float));
    }
}

// tile[pair of keys, channel]
static void read_zipped_tile(const Block *b, const Heads *source, i64 dim, Keys keys, float *tile) {
    const char *rows[KEYS + 1];
    find_rows(b, source, keys, rows);
    rows[keys.count] = NULL;
    for (i64 j = 0; j < keys.count; j += 2) {
        prefetch_ahead(source, rows[j], dim);
        prefetch_ahead(source, rows[j + 1], dim);
        zip_rows(source->format, rows[j], rows[j + 1], dim, tile + j / 2 * dim, TILE_COLUMNS);
    }
}

// A product whose B and C are across the queries. Narrow builds take a tile's columns at a time, which fit their L1.
static void multiply_across(const Block *b, Product p, Across *input, Across *out) {
    p.pairs = b->a->pairs;
    p.b_row = p.c_row = PITCH;
    p.b_panel = TILE_COLUMNS;
    for (i64 i = 0; i < b->columns; i += WIDE_COLUMNS) {
        p.columns = min(WIDE_COLUMNS, b->columns - i);
        p.b = input[0] + i;
        p.c = out[0] + i;
        multiply(&p);
    }
}

void dot_with_keys(const Block *b, const Heads *source, i64 dim, Keys keys, Across *across, float scale, float *tile,
                   Across *out) {
    const i64 words = words_of(dim, b->a->pairs);
    read_tile(b, source, dim, keys, tile);
    Product p = {.rows = keys.count, .depth = words, .a = tile, .a_row = words, .a_step = 1, .scale = scale};
    multiply_across(b, p, across, out);
}

void add_weighted(const Block *b, const Heads *source, i64 dim, Keys keys, Across *weights, float *tile, Across *out) {
    if (b->a->pairs) {
        read_zipped_tile(b, source, dim, keys, tile);
        pair_up_rows(weights[0], keys.count, b->columns, PITCH);
    } else {
        read_tile(b, source, dim, keys, tile);
    }
    const i64 words = words_of(keys.count, b->a->pairs);
    Product p = {.rows = dim, .depth = words, .a = tile, .a_row = 1, .a_step = dim, .scale = 1, .accumulate = 1};
    multiply_across(b, p, weights, out);
}

void find_scores(const Block *b, Keys keys, Across *q, float *tile, Across *scores) {
    const Attention *a = b->a;
    dot_with_keys(b, &a->k, a->dim, keys, q, a->scale, tile, scores);
    const int all_visible = !a->mask && b->all.first <= keys.first && keys.first + keys.count - 1 <= b->all.last;
    if (all_visible && !a->softcap) return;
    EACH_VECTOR(i, b->columns) {
        ivec first = {0}, last = {0};  // within the tile
        for (int r = 0; r < LANES; r++) {
            first[r] = min(max(b->spans[i + r].first - keys.first, 0), KEYS);
            last[r] = min(max(b->spans[i + r].last - keys.first, -1), KEYS);
        }
        for (int j = 0; j < keys.count; j++) {
            ivec visible = (first <= j) & (j <= last) & -!is_padding(a, b->batch, keys.first + j);
            store(scores[j] + i, choose(visible, capped(load(scores[j] + i), a->softcap), splat(-INFINITY)));
        }
    }
}
