// The inner loop for few rows of x, where memory is the limit: dot products with four stored rows at once. Callers take
// the four from far apart, because one thread reads four streams faster than one. Each weight comes from memory once
// for all the tokens, and a token's result does not depend on how many there are.
#pragma once
#include "formats.h"

#define STREAMS 4
#define PREFETCH_BYTES 1536
#define MOST_DOT_TOKENS 32

extern int has_large_l1 __attribute__((visibility("hidden")));

// Asks for the weights that a stream will soon reach. In a small L1, four streams and x would push one another out, so
// there they wait in L2.
INLINE void prefetch_stream(const char *at) {
    if (has_large_l1) __builtin_prefetch(at + PREFETCH_BYTES);
    else __builtin_prefetch(at + PREFETCH_BYTES, 0, 2);
}

// The same for so many bytes of each stream. The flag is read every time, or the compiler would write each loop twice.
INLINE void prefetch_streams(const char *const *at, const int bytes) {
    if (*(volatile int *)&has_large_l1) {
        UNROLLED for (int line = 0; line < bytes; line += 64)
            UNROLLED for (int r = 0; r < STREAMS; r++) __builtin_prefetch(at[r] + line + PREFETCH_BYTES);
    } else {
        UNROLLED for (int line = 0; line < bytes; line += 64)
            UNROLLED for (int r = 0; r < STREAMS; r++) __builtin_prefetch(at[r] + line + PREFETCH_BYTES, 0, 2);
    }
}

typedef float Dots[STREAMS];  // of one token with each row

// out[t][r] = x[t] · rows[r], for each of `tokens` rows of x, which are x_row floats apart.
void dot_rows(Format format, const Row *rows, const float *x, i64 x_row, i64 tokens, i64 width, Dots *out);

// The same where both hold bfloat16. x_row counts pairs.
void dot_bf16_rows(const Row *rows, const float *x, i64 x_row, i64 tokens, i64 width, Dots *out);
