// The few operations that differ between instruction sets. Arithmetic uses the compiler's vector operators.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))  // for a hot loop that needs every register
#define UNROLLED _Pragma("GCC unroll 16")
// For sums that live in registers. `= {0}` would become a slow string instruction, and put them in memory.
#define CLEAR(sums, rows, columns) \
    UNROLLED for (int r_ = 0; r_ < (rows); r_++) UNROLLED for (int c_ = 0; c_ < (columns); c_++) sums[r_][c_] = (__typeof__(sums[0][0])){0}
typedef int64_t i64;

#if defined(USE_AVX512)
#include <immintrin.h>
#define LANES 16
#elif defined(USE_AVX2)
#include <immintrin.h>
#define LANES 8
#elif defined(USE_NEON)
#include <arm_neon.h>
#define LANES 4
#else
#define LANES 4
#endif
#define BYTES (4 * LANES)

typedef float vec __attribute__((vector_size(BYTES)));
typedef int32_t ivec __attribute__((vector_size(BYTES)));
typedef uint32_t uvec __attribute__((vector_size(BYTES)));  // also four bytes to a lane

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const void *from) { vec v; memcpy(&v, from, BYTES); return v; }
INLINE void store(void *to, vec v) { memcpy(to, &v, BYTES); }
INLINE vec to_float(ivec v) { return __builtin_convertvector(v, vec); }
INLINE vec choose(ivec condition, vec yes, vec no) { return (vec)((condition & (ivec)yes) | (~condition & (ivec)no)); }
INLINE vec magnitude(vec v) { return (vec)((uvec)v & 0x7FFFFFFF); }
INLINE uvec low_nibbles(uvec v) { return v & 0x0F0F0F0F; }
INLINE uvec high_nibbles(uvec v) { return v >> 4 & 0x0F0F0F0F; }

// What each header below provides:
//   madd(a, b, c)             a * b + c
//   larger, smaller(a, b)     b if either is NaN, or NaN
//   sum4(a, b, c, d, out)     the four sums across lanes, each added up in the same order
//   transpose(v)              LANES vectors, in place
//   load_bf16, load_f16, load_i8, store_f16, from_f16, to_f16, splat_f16
//   load_nibbles(p, table, v) the 32 values table[code] / NIBBLE_UNIT of a 4-bit block
//   dot_bytes(sum, w, x)      each lane gains its four products of bytes: x is signed, and w signed plus BYTE_BIAS
//   dot_nibbles(sum, w, x)    the same for w in 0 to 15, into a narrow sum that holds eight calls;
//   widen_sum(sum)            that sum as int32
//   load_halves(p)            in each four lanes, the first 16 of the next 32 bytes
//   add_pairs(a, b)           in each four lanes, a's neighbours added and then b's; all must fit in 16 bits
//   spread(p)                 p[j] in the four lanes from 4j
//   gather_f16(p)             p[i][j] in lane 4j + i
//   IN_ORDER(sum)             keeps the compiler from reordering a running integer sum
//   relax()                   a hint inside a spinning loop
#if defined(USE_AVX512)
#include "vector_avx512.h"
#elif defined(USE_AVX2)
#include "vector_avx2.h"
#elif defined(USE_NEON)
#include "vector_neon.h"
#else
#include "vector_scalar.h"
#endif

#if LANES < 16  // what AVX-512 alone does otherwise
#define BYTE_BIAS 0u
// p[j] in the eight lanes from 8j.
INLINE vec spread_wide(const float *p) { return splat(*p); }
INLINE vec spread_wide_f16(const uint16_t *p) { return splat_f16(*p); }
// Fewer than BYTES, and then zeros.
INLINE vec load_bytes(const void *p, i64 count) {
    vec padded = {0};
    memcpy(&padded, p, count);
    return padded;
}
#endif

INLINE float sum(vec v) {
    float sums[4];
    sum4(v, v, v, v, sums);
    return sums[0];
}

INLINE float largest(vec v) {
    float best = v[0];
    for (int i = 1; i < LANES; i++) best = v[i] > best ? v[i] : best;
    return best;
}

// The ends of rows: `count` may be below LANES, and the missing lanes read as `fill`.
INLINE vec load_some(const float *from, i64 count, float fill) {
    if (count >= LANES) return load(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
    return load(lanes);
}

INLINE void store_some(float *to, i64 count, vec v) {
    if (count >= LANES) return store(to, v);
    float lanes[LANES];
    store(lanes, v);
    memcpy(to, lanes, count * sizeof(float));
}
