// 64-bit Arm with the dot-product extension. vector.h says what each function does.
#pragma once

INLINE vec madd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec smaller(vec a, vec b) { return vminq_f32(a, b); }
INLINE float largest(vec v) { return vmaxvq_f32(v); }
INLINE vec square_root(vec v) { return vsqrtq_f32(v); }
INLINE vec even_lanes(vec a, vec b) { return vuzp1q_f32(a, b); }
INLINE vec odd_lanes(vec a, vec b) { return vuzp2q_f32(a, b); }

INLINE void sum4(vec a, vec b, vec c, vec d, float *out) {
    store(out, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}

INLINE void transpose(vec *v) {
    vec low_even = vzip1q_f32(v[0], v[2]), low_odd = vzip1q_f32(v[1], v[3]);
    vec high_even = vzip2q_f32(v[0], v[2]), high_odd = vzip2q_f32(v[1], v[3]);
    v[0] = vzip1q_f32(low_even, low_odd);
    v[1] = vzip2q_f32(low_even, low_odd);
    v[2] = vzip1q_f32(high_even, high_odd);
    v[3] = vzip2q_f32(high_even, high_odd);
}

INLINE vec load_bf16(const void *p) { return (vec)vshll_n_u16(vld1_u16(p), 16); }
INLINE vec load_f16(const void *p) { return vcvt_f32_f16((float16x4_t)vld1_u16(p)); }
INLINE vec load_i8(const void *p) {
    int32_t four;
    memcpy(&four, p, 4);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(four)))));
}
INLINE void store_f16(void *p, vec v) { vst1_u16(p, (uint16x4_t)vcvt_f16_f32(v)); }
INLINE vec splat_f16(uint16_t bits) { return vcvt_f32_f16((float16x4_t)vdup_n_u16(bits)); }
INLINE float from_f16(uint16_t bits) { return splat_f16(bits)[0]; }
INLINE uint16_t to_f16(float x) { return vget_lane_u16((uint16x4_t)vcvt_f16_f32(splat(x)), 0); }

// Values land in the top byte of each lane, where their sign is right: so they come out 2^24 times too large.
#define NIBBLE_UNIT 0x1p-24f
INLINE void load_nibbles(const void *p, const int8_t *table, vec *v) {
    uvec codes = (uvec)load(p);
    int8x16_t evens = vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)low_nibbles(codes));
    int8x16_t odds = vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)high_nibbles(codes));
    int8x16_t halves[2] = {vzip1q_s8(evens, odds), vzip2q_s8(evens, odds)};
    UNROLLED for (unsigned i = 0; i < 8; i++) {
        uvec places = ((uvec){0, 1, 2, 3} + i % 4 * 4) << 24 | 0xFFFFFF;
        v[i] = vcvtq_f32_s32((int32x4_t)vqtbl1q_s8(halves[i / 4], (uint8x16_t)places));
    }
}

#define BYTE_BIAS 0u
#define NARROW_SUMS 0
INLINE ivec dot_bytes(ivec sum, uvec w, uvec x) { return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x); }
INLINE ivec dot_nibbles(ivec sum, uvec w, uvec x) { return dot_bytes(sum, w, x); }
INLINE ivec widen_sum(ivec sum) { return sum; }
INLINE ivec add_pairs(ivec a, ivec b) { return vpaddq_s32(a, b); }
INLINE uvec shuffle_pieces(uvec v, uvec places) { return (uvec)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)places); }

INLINE ivec add_short_pairs(ivec a, ivec b) { return add_pairs(a, b); }
INLINE void split_blocks(const char *p, uvec *out) { memcpy(out, p, 2 * BYTES); }
INLINE vec with_piece(vec v, int pieces, const void *p) { return pieces ? load(p) : v; }
INLINE void transpose_pieces(vec *v) { transpose(v); }
INLINE vec widen_f16(uvec bits) { return vcvt_f32_f16((float16x4_t)vmovn_u32(bits)); }
INLINE vec spread(const float *p) { return splat(*p); }
INLINE vec gather_f16(const uint16_t *const *p) { return load_f16((uint16_t[]){*p[0], *p[1], *p[2], *p[3]}); }

INLINE void relax(void) { __asm__ volatile("yield"); }
#define IN_ORDER(sum)
