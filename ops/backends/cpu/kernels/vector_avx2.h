// AVX2 with FMA and F16C, and with AVX-VNNI if it is compiled for that. vector.h says what each function does.
#pragma once

INLINE vec madd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec square_root(vec v) { return _mm256_sqrt_ps(v); }

INLINE float largest(vec v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ps(two, _mm_movehdup_ps(two))[0];
}

INLINE vec in_order(vec quarters) { return (vec)_mm256_permute4x64_pd((__m256d)quarters, 0xD8); }
INLINE vec even_lanes(vec a, vec b) { return in_order(_mm256_shuffle_ps(a, b, 0x88)); }
INLINE vec odd_lanes(vec a, vec b) { return in_order(_mm256_shuffle_ps(a, b, 0xDD)); }

INLINE void sum4(vec a, vec b, vec c, vec d, float *out) {
    vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    vec halves = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    _mm_storeu_ps(out, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

INLINE void transpose(vec *v) {
    vec pairs[8], quads[8];
    UNROLLED for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

INLINE __m256i in_both_halves(const void *p) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(p)); }

INLINE vec load_bf16(const void *p) {
    const __m256i places = _mm256_setr_epi32(0x0100FFFF, 0x0302FFFF, 0x0504FFFF, 0x0706FFFF,  //
                                             0x0908FFFF, 0x0B0AFFFF, 0x0D0CFFFF, 0x0F0EFFFF);
    return (vec)_mm256_shuffle_epi8(in_both_halves(p), places);
}
INLINE vec load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vec load_i8(const void *p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(p))); }
INLINE void store_f16(void *p, vec v) { _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
INLINE float from_f16(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

// Values land in the top byte of each lane, where their sign is right: so they come out 2^24 times too large.
#define NIBBLE_UNIT 0x1p-24f
INLINE void load_nibbles(const void *p, const int8_t *table, vec *v) {
    const __m256i own_bytes = _mm256_setr_epi32(0x05040100, 0x0D0C0908, 0x05040100, 0x0D0C0908,  //
                                                0x07060302, 0x0F0E0B0A, 0x07060302, 0x0F0E0B0A);
    uvec codes = (uvec)_mm256_shuffle_epi8(in_both_halves(p), own_bytes) >> (uvec){0, 0, 4, 4, 0, 0, 4, 4};
    __m256i values = _mm256_shuffle_epi8(in_both_halves(table), (__m256i)low_nibbles(codes));
    UNROLLED for (unsigned i = 0; i < 4; i++) {
        uvec places = ((uvec){0, 8, 1, 9, 0, 8, 1, 9} + 2 * i) << 24 | 0xFFFFFF;
        v[i] = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(values, (__m256i)places));
    }
}

INLINE ivec add_halves(__m256i v) { return (ivec)_mm256_madd_epi16(v, _mm256_set1_epi16(1)); }
INLINE ivec add_pairs(ivec a, ivec b) {
    return (ivec)_mm256_shuffle_ps((vec)a, (vec)b, 0x88) + (ivec)_mm256_shuffle_ps((vec)a, (vec)b, 0xDD);
}
INLINE ivec add_short_pairs(ivec a, ivec b) { return add_halves(_mm256_packs_epi32((__m256i)a, (__m256i)b)); }

#ifdef __AVXVNNI__
#define BYTE_BIAS 128u
#define NARROW_SUMS 0
INLINE ivec dot_bytes(ivec sum, uvec w, uvec x) {
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
}
INLINE ivec dot_nibbles(ivec sum, uvec w, uvec x) { return dot_bytes(sum, w, x); }
INLINE ivec widen_sum(ivec sum) { return sum; }
#else
#define BYTE_BIAS 0u
#define NARROW_SUMS 1
INLINE ivec widen_sum(ivec sum) { return add_halves((__m256i)sum); }
INLINE ivec dot_nibbles(ivec sum, uvec w, uvec x) {
    return (ivec)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
}
INLINE ivec dot_bytes(ivec sum, uvec w, uvec x) {  // the instruction wants one side unsigned: move w's sign to x
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), _mm256_sign_epi8((__m256i)x, (__m256i)w));
    return sum + add_halves(pairs);
}
#endif

INLINE uvec shuffle_pieces(uvec v, uvec places) { return (uvec)_mm256_shuffle_epi8((__m256i)v, (__m256i)places); }

INLINE void split_blocks(const char *p, uvec *out) {
    out[0] = (uvec)_mm256_loadu2_m128i((const void *)(p + 32), (const void *)p);
    out[1] = (uvec)_mm256_loadu2_m128i((const void *)(p + 48), (const void *)(p + 16));
}
INLINE vec with_piece(vec v, int pieces, const void *p) {
    const vec both = (vec)in_both_halves(p);
    if (pieces == 3) return both;
    return pieces == 1 ? _mm256_blend_ps(v, both, 0x0F) : _mm256_blend_ps(v, both, 0xF0);
}
INLINE void transpose_pieces(vec *v) {
    const vec low[2] = {_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpacklo_ps(v[2], v[3])};
    const vec high[2] = {_mm256_unpackhi_ps(v[0], v[1]), _mm256_unpackhi_ps(v[2], v[3])};
    v[0] = _mm256_shuffle_ps(low[0], low[1], 0x44);
    v[1] = _mm256_shuffle_ps(low[0], low[1], 0xEE);
    v[2] = _mm256_shuffle_ps(high[0], high[1], 0x44);
    v[3] = _mm256_shuffle_ps(high[0], high[1], 0xEE);
}
INLINE vec widen_f16(uvec bits) {
    const __m256i low = (__m256i)(bits & 0xFFFF);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
INLINE vec spread(const float *p) { return _mm256_blend_ps(splat(p[0]), splat(p[1]), 0xF0); }
INLINE vec gather_f16(const uint16_t *const *p) {
    const __m128i places = _mm_setr_epi16(0x100, 0x504, 0x908, 0xD0C, 0x302, 0x706, 0xB0A, 0xF0E);
    __m128 pairs[4];
    UNROLLED for (int i = 0; i < 4; i++) pairs[i] = _mm_broadcast_ss((const float *)p[i]);
    __m128 all = _mm_blend_ps(_mm_blend_ps(pairs[0], pairs[1], 2), _mm_blend_ps(pairs[2], pairs[3], 8), 12);
    return _mm256_cvtph_ps(_mm_shuffle_epi8((__m128i)all, places));
}
INLINE vec splat_f16(uint16_t bits) { return _mm256_cvtph_ps(_mm_set1_epi16(bits)); }

INLINE void relax(void) { _mm_pause(); }
// Keeps a running sum as written. Left alone, gcc turns unrolled integer sums into a tree that spills registers.
#define IN_ORDER(sum) __asm__("" : "+x"(sum))
