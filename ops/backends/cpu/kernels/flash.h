// What both passes of flash attention are built from.
//
// A task holds a block of queries across the lanes, and walks over tiles of keys. With scores laid out [key, query],
// the softmax needs no sum across lanes, and keys and values are only ever converted, never transposed. The matmuls
// take words, as tiles.h defines them.
#pragma once
#include "attention.h"
#include "tiles.h"

#define QUERIES 64
#define KEYS 96
#define MOST_CHANNELS 576     // what the scratch space holds: a latent's 512, and 64 for RoPE
#define PITCH (QUERIES + 16)  // of a row across the queries; a power of two would crowd L1's sets

typedef float Across[PITCH];  // one value for each query of a block

typedef struct {
    const Attention *a;
    i64 batch, kv_head;
    i64 count, columns;  // queries, and that rounded up to whole tiles
    i64 head[QUERIES], query[QUERIES];
    Span spans[QUERIES];
    Span any, all;  // the keys that some query sees, and that every query sees
} Block;

typedef struct {
    i64 first, count;
} Keys;

INLINE Keys keys_from(const Block *b, i64 first) { return (Keys){first, min(KEYS, b->any.last + 1 - first)}; }

// Row r of `heads` heads from `head`, taken position by position, is query r / heads of head + r % heads.
void find_block(const Attention *a, i64 batch, i64 head, i64 heads, i64 first_row, Block *b);

// across[word, query] from the block's rows of float32 heads, and back again.
void read_across(const Block *b, const Heads *source, i64 dim, int pairs, Across *across);
void write_across(const Block *b, const Heads *target, i64 dim, Across *across);

// out[key, query] = scale * source[key, :] · across[:, query]. `tile` is working space.
void dot_with_keys(const Block *b, const Heads *source, i64 dim, Keys keys, Across *across, float scale, float *tile,
                   Across *out);

// The same with the keys themselves, capped, and with -infinity where a query does not see the key.
void find_scores(const Block *b, Keys keys, Across *q, float *tile, Across *scores);

// out[:, query] += the sum over keys of weights[key, query] * source[key, :]. The weights are overwritten.
void add_weighted(const Block *b, const Heads *source, i64 dim, Keys keys, Across *weights, float *tile, Across *out);

// `count` rows of whole tiles, `pitch` floats apart, become half as many rows of pairs, in place.
void pair_up_rows(float *rows, i64 count, i64 width, i64 pitch);
