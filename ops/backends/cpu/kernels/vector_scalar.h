// Any processor: plain loops over four lanes. vector.h says what each function does.
#pragma once

#define EACH_LANE(i) for (int i = 0; i < LANES; i++)

INLINE vec madd(vec a, vec b, vec c) { return a * b + c; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }
INLINE float largest(vec v) { return fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3])); }
INLINE vec square_root(vec v) { return (vec){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])}; }
INLINE vec even_lanes(vec a, vec b) { return (vec){a[0], a[2], b[0], b[2]}; }
INLINE vec odd_lanes(vec a, vec b) { return (vec){a[1], a[3], b[1], b[3]}; }

INLINE void transpose(vec *v) {
    vec old[LANES] = {v[0], v[1], v[2], v[3]};
    EACH_LANE(i) v[i] = (vec){old[0][i], old[1][i], old[2][i], old[3][i]};
}

INLINE void sum4(vec a, vec b, vec c, vec d, float *out) {
    vec v[LANES] = {a, b, c, d};
    transpose(v);
    store(out, (v[0] + v[1]) + (v[2] + v[3]));
}

INLINE uvec load_u16(const void *p) {
    const uint16_t *bits = p;
    return (uvec){bits[0], bits[1], bits[2], bits[3]};
}

INLINE vec widen_f16(uvec bits) {
    uvec unsigned_bits = bits & 0x7FFF;
    vec value = choose(unsigned_bits < 0x400, to_float((ivec)unsigned_bits) * 0x1p-24f,  // subnormal
                       (vec)((unsigned_bits << 13) + (112 << 23)));
    return (vec)((uvec)value | ((uvec)(unsigned_bits >= 0x7C00) & 0x7F800000) | (bits & 0x8000) << 16);
}

static inline uint16_t to_f16(float x) {
    uint16_t sign = signbit(x) ? 0x8000 : 0;
    if (!(fabsf(x) < 65520)) return sign | (isnan(x) ? 0x7E00 : 0x7C00);
    int exponent;
    frexpf(fmaxf(fabsf(x), 0x1p-14f), &exponent);
    // The rounded significand includes its leading 1, which carries into the exponent's field.
    return sign | (((exponent + 13) << 10) + (int)nearbyintf(ldexpf(fabsf(x), 11 - exponent)));
}

INLINE vec load_bf16(const void *p) { return (vec)(load_u16(p) << 16); }
INLINE vec load_f16(const void *p) { return widen_f16(load_u16(p)); }
INLINE vec splat_f16(uint16_t bits) { return widen_f16(bits + (uvec){0}); }
INLINE float from_f16(uint16_t bits) { return splat_f16(bits)[0]; }
INLINE void store_f16(void *p, vec v) { EACH_LANE(i)((uint16_t *)p)[i] = to_f16(v[i]); }
INLINE vec load_i8(const void *p) {
    const int8_t *codes = p;
    return (vec){codes[0], codes[1], codes[2], codes[3]};
}

#define NIBBLE_UNIT 1.0f
INLINE void load_nibbles(const void *p, const int8_t *table, vec *v) {
    const uint8_t *pairs = p;
    for (int i = 0; i < 8; i++, pairs += 2)
        v[i] = (vec){table[pairs[0] & 15], table[pairs[0] >> 4], table[pairs[1] & 15], table[pairs[1] >> 4]};
}

#define BYTE_BIAS 0u
#define NARROW_SUMS 0
static inline ivec dot_bytes(ivec sum, uvec w, uvec x) {
    for (int shift = 0; shift < 32; shift += 8) sum += ((ivec)(w << shift) >> 24) * ((ivec)(x << shift) >> 24);
    return sum;
}
INLINE ivec dot_nibbles(ivec sum, uvec w, uvec x) { return dot_bytes(sum, w, x); }
INLINE ivec widen_sum(ivec sum) { return sum; }
INLINE ivec add_pairs(ivec a, ivec b) { return (ivec){a[0] + a[1], a[2] + a[3], b[0] + b[1], b[2] + b[3]}; }

static inline uvec shuffle_pieces(uvec v, uvec places) {
    bvec bytes = (bvec)places;
    for (int i = 0; i < BYTES; i++) bytes[i] = ((bvec)v)[bytes[i]];
    return (uvec)bytes;
}

INLINE ivec add_short_pairs(ivec a, ivec b) { return add_pairs(a, b); }
INLINE void split_blocks(const char *p, uvec *out) { memcpy(out, p, 2 * BYTES); }
INLINE vec with_piece(vec v, int pieces, const void *p) { return pieces ? load(p) : v; }
INLINE void transpose_pieces(vec *v) { transpose(v); }
INLINE vec spread(const float *p) { return splat(*p); }
INLINE vec gather_f16(const uint16_t *const *p) { return widen_f16((uvec){*p[0], *p[1], *p[2], *p[3]}); }

INLINE void relax(void) {}
#define IN_ORDER(sum)
