// AVX-512, with VBMI and VNNI if it is compiled for them. vector.h says what each function does.
#pragma once

#define LANE_NUMBERS ((ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

INLINE vec madd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE float largest(vec v) { return _mm512_reduce_max_ps(v); }
INLINE vec square_root(vec v) { return _mm512_sqrt_ps(v); }

// Only processors with AVX-512 BF16 have the next two instructions, and only they are sent work in pairs.
INLINE vec dot_pairs(vec sum, vec a, vec b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE vec pair_neighbours(vec a, vec b) {
    vec pairs;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(a), "v"(b));
    return pairs;
}

INLINE vec pair_up(vec first, vec second) {
    const ivec places = LANE_NUMBERS | (LANE_NUMBERS + 16) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)places, (__m512i)pair_neighbours(first, second));
}

INLINE void sum4(vec a, vec b, vec c, vec d, float *out) {
    vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    vec quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
    _mm_storeu_ps(out, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

INLINE vec pick(vec a, vec b, ivec lanes) { return _mm512_permutex2var_ps(a, (__m512i)lanes, b); }
INLINE vec even_lanes(vec a, vec b) { return pick(a, b, 2 * LANE_NUMBERS); }
INLINE vec odd_lanes(vec a, vec b) { return pick(a, b, 2 * LANE_NUMBERS + 1); }

INLINE void transpose(vec *v) {  // four perfect shuffles
    const ivec low = LANE_NUMBERS >> 1 | (LANE_NUMBERS & 1) << 4;
    const ivec high = low + 8;
    UNROLLED for (int round = 0; round < 4; round++) {
        vec zipped[16];
        UNROLLED for (int i = 0; i < 16; i++) zipped[i] = pick(v[i / 2], v[i / 2 + 8], i % 2 ? high : low);
        UNROLLED for (int i = 0; i < 16; i++) v[i] = zipped[i];
    }
}

INLINE vec load_bytes(const void *p, i64 count) { return (vec)_mm512_maskz_loadu_epi8((1ull << count) - 1, p); }

INLINE uvec move_bits(uvec v, uvec from, int to) { return (uvec)_mm512_rorv_epi32((__m512i)v, (__m512i)(from - to)); }

INLINE vec load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vec load_i8(const void *p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(p))); }
INLINE void store_f16(void *p, vec v) { _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
INLINE float from_f16(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vec splat_f16(uint16_t bits) { return _mm512_cvtph_ps(_mm256_set1_epi16(bits)); }

#ifdef __AVX512VBMI__
INLINE vec load_bf16(const void *p) {
    const __m512i places = (__m512i)(LANE_NUMBERS * 0x02020000 + 0x01000000);
    __m512i stored = _mm512_castsi256_si512(_mm256_loadu_si256(p));
    return (vec)_mm512_maskz_permutexvar_epi8(0xCCCCCCCCCCCCCCCC, places, stored);
}
INLINE __m512i spread_nibbles(i64 codes) {
    return _mm512_multishift_epi64_epi8((__m512i)(4 * LANE_NUMBERS), _mm512_set1_epi64(codes));
}
#else
INLINE vec load_bf16(const void *p) { return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16); }
INLINE __m512i spread_nibbles(i64 codes) {
    __m512i words = _mm512_permutexvar_epi32((__m512i)(LANE_NUMBERS / 8), _mm512_set1_epi64(codes));
    return (__m512i)((uvec)words >> (uvec)(LANE_NUMBERS % 8 * 4));
}
#endif

// spread_nibbles gives lane i the bits from 4i on. The look-up ignores all but the lowest four.
#define NIBBLE_UNIT 1.0f
INLINE void load_nibbles(const void *p, const int8_t *table, vec *v) {
    UNROLLED for (int i = 0; i < 2; i++) {
        i64 codes;
        memcpy(&codes, (const char *)p + 8 * i, 8);
        v[i] = _mm512_permutexvar_ps(spread_nibbles(codes), load_i8(table));
    }
}

INLINE ivec add_halves(__m512i v) { return (ivec)_mm512_madd_epi16(v, _mm512_set1_epi16(1)); }
INLINE ivec add_pairs(ivec a, ivec b) {
    return (ivec)_mm512_shuffle_ps((vec)a, (vec)b, 0x88) + (ivec)_mm512_shuffle_ps((vec)a, (vec)b, 0xDD);
}
INLINE ivec add_short_pairs(ivec a, ivec b) { return add_halves(_mm512_packs_epi32((__m512i)a, (__m512i)b)); }

#ifdef __AVX512VNNI__
#define BYTE_BIAS 128u
#define NARROW_SUMS 0
INLINE ivec dot_bytes(ivec sum, uvec w, uvec x) {  // with the intrinsic, gcc copies every sum to another register
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
INLINE ivec dot_nibbles(ivec sum, uvec w, uvec x) { return dot_bytes(sum, w, x); }
INLINE ivec widen_sum(ivec sum) { return sum; }
#define IN_ORDER(sum)
#else
#define BYTE_BIAS 0u
#define NARROW_SUMS 1
INLINE ivec widen_sum(ivec sum) { return add_halves((__m512i)sum); }
INLINE ivec dot_nibbles(ivec sum, uvec w, uvec x) {
    return (ivec)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)w, (__m512i)x));
}
INLINE ivec dot_bytes(ivec sum, uvec w, uvec x) {  // the instruction wants one side unsigned: move w's sign to x
    __mmask64 negative = _mm512_movepi8_mask((__m512i)w);
    __m512i signed_x = _mm512_mask_sub_epi8((__m512i)x, negative, _mm512_setzero_si512(), (__m512i)x);
    return sum + add_halves(_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)w), signed_x));
}
#define IN_ORDER(sum) __asm__("" : "+v"(sum))
#endif

INLINE uvec shuffle_pieces(uvec v, uvec places) { return (uvec)_mm512_shuffle_epi8((__m512i)v, (__m512i)places); }

INLINE void split_blocks(const char *p, uvec *out) {
    out[0] = (uvec)_mm512_shuffle_f32x4(load(p), load(p + 64), 0x88);
    out[1] = (uvec)_mm512_shuffle_f32x4(load(p), load(p + 64), 0xDD);
}
INLINE vec with_piece(vec v, int pieces, const void *p) {
    if (pieces == 15) return _mm512_broadcast_f32x4(_mm_loadu_ps(p));
    const __mmask16 lanes = ((pieces & 1) | (pieces & 2) << 3 | (pieces & 4) << 6 | (pieces & 8) << 9) * 15;
    return _mm512_mask_broadcast_f32x4(v, lanes, _mm_loadu_ps(p));
}
INLINE void transpose_pieces(vec *v) {
    const vec low[2] = {_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpacklo_ps(v[2], v[3])};
    const vec high[2] = {_mm512_unpackhi_ps(v[0], v[1]), _mm512_unpackhi_ps(v[2], v[3])};
    v[0] = _mm512_shuffle_ps(low[0], low[1], 0x44);
    v[1] = _mm512_shuffle_ps(low[0], low[1], 0xEE);
    v[2] = _mm512_shuffle_ps(high[0], high[1], 0x44);
    v[3] = _mm512_shuffle_ps(high[0], high[1], 0xEE);
}
INLINE vec widen_f16(uvec bits) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits)); }
INLINE vec spread(const float *p) {
    return _mm512_permutexvar_ps((__m512i)(LANE_NUMBERS / 4), _mm512_castps128_ps512(_mm_loadu_ps(p)));
}
INLINE vec gather_f16(const uint16_t *const *p) {
    const __m256i places = _mm256_setr_epi16(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m256i fours[4];
    UNROLLED for (int i = 0; i < 4; i++) fours[i] = _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)p[i]));
    __m256i low = _mm256_blend_epi32(fours[0], fours[1], 0x0C);
    __m256i high = _mm256_blend_epi32(fours[2], fours[3], 0xC0);
    return _mm512_cvtph_ps(_mm256_permutexvar_epi16(places, _mm256_blend_epi32(low, high, 0xF0)));
}

INLINE void relax(void) { _mm_pause(); }
