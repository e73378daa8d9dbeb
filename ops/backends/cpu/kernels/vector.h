// The few operations that differ between instruction sets. Arithmetic uses the compiler's vector operators.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))  // for a hot loop that needs every register
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")

// For sums that live in registers. `= {0}` would become a slow string instruction, and put them in memory.
#define CLEAR(sums, rows, columns)                 \
    UNROLLED for (int r_ = 0; r_ < (rows); r_++)   \
        UNROLLED for (int c_ = 0; c_ < (columns); c_++) sums[r_][c_] = (__typeof__(sums[0][0])){0}

// For sums that must not: the compiler would keep them in the registers that the loop needs.
#define IN_MEMORY(sums) __asm__ volatile("" : : "r"(sums) : "memory")

// For a pointer that a loop reads at many offsets: the compiler would give each offset a register of its own.
#define IN_REGISTER(pointer) __asm__("" : "+r"(pointer))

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

#if LANES > 4  // for a loop whose turns are too many to unroll when vectors are short
#define UNROLLED_IF_WIDE UNROLLED
#else
#define UNROLLED_IF_WIDE NOT_UNROLLED
#endif

typedef float vec __attribute__((vector_size(BYTES)));
typedef int32_t ivec __attribute__((vector_size(BYTES)));
typedef uint32_t uvec __attribute__((vector_size(BYTES)));  // also four bytes to a lane
typedef uint8_t bvec __attribute__((vector_size(BYTES)));

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, BYTES);
    return v;
}

INLINE void store(void *to, vec v) { memcpy(to, &v, BYTES); }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE uvec splat_word(uint32_t word) { return word + (uvec){0}; }

// The 32 bits at `from`, untouched, in every lane.
INLINE vec load_splat(const void *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    return (vec)splat_word(word);
}

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(numbers);
}

INLINE vec to_float(ivec v) { return __builtin_convertvector(v, vec); }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec magnitude(vec v) { return (vec)((uvec)v & 0x7FFFFFFF); }
INLINE uvec low_nibbles(uvec v) { return v & 0x0F0F0F0F; }
INLINE uvec high_nibbles(uvec v) { return v >> 4 & 0x0F0F0F0F; }

// The nearest bfloat16, ties to even, in the low half of each lane.
INLINE uvec nearest_bf16(vec v) {
    uvec bits = (uvec)v;
    uvec nearest = bits + 0x7FFF + (bits >> 16 & 1);
    return (uvec)choose(v == v, (vec)nearest, splat(NAN)) >> 16;
}

// What each header below provides. For floats:
//   madd(a, b, c)             a * b + c
//   larger, smaller(a, b)     b if either is NaN, or NaN
//   largest(v), square_root(v)
//   sum4(a, b, c, d, out)     the four sums across lanes, each added up in the same order
//   transpose(v)              LANES vectors, in place
//   even_lanes, odd_lanes     of a and then b
//   load_bf16, load_f16, load_i8, store_f16, from_f16, to_f16, splat_f16
//   load_nibbles(p, table, v) the 32 values table[code] / NIBBLE_UNIT of a 4-bit block
// For integers:
//   dot_bytes(sum, w, x)      each lane gains its four products of bytes: x is signed, and w signed plus BYTE_BIAS
//   dot_nibbles(sum, w, x)    the same for small unsigned w. With NARROW_SUMS, a lane is two 16-bit sums,
//   widen_sum(sum)            which this adds up
//   shuffle_pieces(v, places) in each piece of 16 bytes, the byte at each place, where places are below 16
//   split_blocks(p, halves)   of LANES / 4 blocks of 32 bytes, the front halves and the back ones
//   add_pairs(a, b)           in each four lanes, a's neighbours added and then b's
//   add_short_pairs(a, b)     the same in fewer instructions, where a and b fit in 16 bits
//   spread(p)                 p[j] in the four lanes from 4j
//   with_piece(v, pieces, p)  v, with the 16 bytes at p in each of its LANES / 4 pieces whose bit is set
//   transpose_pieces(v)       four vectors, in place, each piece as a square of its own
//   widen_f16(v)              the float16 in the low half of each lane
//   gather_f16(p)             p[i][j] in lane 4j + i
//   IN_ORDER(sum)             keeps the compiler from reordering a running integer sum
// And relax(), a hint inside a spinning loop.
#if defined(USE_AVX512)
#include "vector_avx512.h"
#elif defined(USE_AVX2)
#include "vector_avx2.h"
#elif defined(USE_NEON)
#include "vector_neon.h"
#else
#include "vector_scalar.h"
#endif

#if LANES < 16  // what AVX-512 alone has instructions for
// Fewer than BYTES, and then zeros.
INLINE vec load_bytes(const void *p, i64 count) {
    vec padded = {0};
    memcpy(&padded, p, count);
    return padded;
}

// Bit `from` of each lane goes to bit `to`, and the bits above it follow. Those below are any.
INLINE uvec move_bits(uvec v, uvec from, int to) { return v >> from << to; }

// Two bfloat16 in each lane: one from each vector, or neighbours from a and then b.
INLINE vec pair_up(vec first, vec second) { return (vec)(nearest_bf16(first) | nearest_bf16(second) << 16); }
INLINE vec pair_neighbours(vec a, vec b) { return pair_up(even_lanes(a, b), odd_lanes(a, b)); }

// Each lane gains the products of both halves.
INLINE vec dot_pairs(vec sum, vec a, vec b) {
    sum = madd((vec)((uvec)a & 0xFFFF0000), (vec)((uvec)b & 0xFFFF0000), sum);
    return madd((vec)((uvec)a << 16), (vec)((uvec)b << 16), sum);
}
#endif

#define ALL_PIECES ((1 << LANES / 4) - 1)
INLINE vec in_each_piece(const void *p) { return with_piece(splat(0), ALL_PIECES, p); }

// table[code] for each byte, where codes are below 16.
INLINE uvec look_up(const void *table, uvec codes) { return shuffle_pieces((uvec)in_each_piece(table), codes); }

INLINE float sum(vec v) {
    float sums[4];
    sum4(v, v, v, v, sums);
    return sums[0];
}

// Lane i is the sum, or the largest, of the lanes of v[i]. There are LANES vectors, which are overwritten.
INLINE vec fold(vec *v, const int to_largest) {
    UNROLLED for (int count = LANES / 2; count; count /= 2) {
        UNROLLED for (int i = 0; i < count; i++) {
            vec evens = even_lanes(v[2 * i], v[2 * i + 1]);
            vec odds = odd_lanes(v[2 * i], v[2 * i + 1]);
            v[i] = to_largest ? larger(evens, odds) : evens + odds;
        }
    }
    return v[0];
}

// out[i] = the sum of lanes i, i + 4 and so on.
INLINE void sum_quads(vec v, float *out) {
    typedef float quad __attribute__((vector_size(16)));
    quad quads[LANES / 4];
    store(quads, v);
    UNROLLED for (int i = 1; i < LANES / 4; i++) quads[0] += quads[i];
    memcpy(out, quads, sizeof(quad));
}

// The low 16 or 8 bits of each lane, side by side.
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t low_bytes __attribute__((vector_size(LANES)));

INLINE void store_halves(void *to, uvec v) {
    halves narrow = __builtin_convertvector(v, halves);
    memcpy(to, &narrow, sizeof narrow);
}

INLINE void store_low_bytes(void *to, uvec v) {
    low_bytes narrow = __builtin_convertvector(__builtin_convertvector(v, halves), low_bytes);
    memcpy(to, &narrow, sizeof narrow);
}

// The ends of rows: `count` may fall short of a vector, and the rest reads as `fill`, or as zeros.
INLINE vec load_some(const float *from, i64 count, float fill) {
    if (count >= LANES) return load(from);
    return choose(lane_numbers() < (int32_t)count, load_bytes(from, count * sizeof(float)), splat(fill));
}

INLINE vec load_bytes_some(const void *from, i64 count) {
    return count >= BYTES ? load(from) : load_bytes(from, count);
}

INLINE uvec load_low_bytes_some(const void *from, i64 count) {
    vec padded = count >= LANES ? load_bytes(from, LANES) : load_bytes(from, count);
    return (uvec)__builtin_convertvector(load_i8(&padded), ivec) & 255;
}

INLINE void store_some(float *to, i64 count, vec v) {
    if (count >= LANES) return store(to, v);
    float lanes[LANES];
    store(lanes, v);
    memcpy(to, lanes, count * sizeof(float));
}
