// Reading and writing values as they are stored. ops/quant/formats.py describes the block formats.
#pragma once
#include "kernel.h"

typedef i64 Format;
enum {  // in the order of format_names, from which Python takes the numbers
    F32, BF16, F16,
    INT8, INT4, MXFP4, NVFP4, AFFINE4, AFFINE8,
    Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4_GGUF, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS,
    FP8, NF4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S,  // these are only ever widened
    FORMATS
};

#define BLOCK 32
#define BLOCK_VECTORS (BLOCK / LANES)

INLINE int is_dense(Format format) { return format == F32 || format == BF16 || format == F16; }
INLINE int is_packed(Format format) { return format >= INT8 && format < FORMATS; }
INLINE int has_integer_codes(Format format) { return format >= INT8 && format < FP8; }
INLINE int is_blockwise(Format format) { return format >= INT8 && format <= MXFP4; }  // one scale for each block
INLINE int is_affine(Format format) { return format == AFFINE4 || format == AFFINE8; }
INLINE int is_gguf(Format format) { return format >= Q8_0 && format <= IQ4_XS; }  // and needs no codebook
INLINE int has_codebook(Format format) { return format >= IQ1_S; }
INLINE i64 if_known(int known, i64 tasks) { return known ? tasks : UNKNOWN_FORMAT; }

// Calls function(format, ...) with the format as a constant, so that each gets its own compiled loop. A kernel has
// refused any other format before its tasks start.
#define WITH_FORMAT(EACH, format, ...) \
    do {                               \
        switch (format) {              \
            EACH(CASE, __VA_ARGS__)    \
            default: __builtin_trap(); \
        }                              \
    } while (0)
#define CASE(format, function, ...) case format: function(format, __VA_ARGS__); break;

#define EACH_DENSE(X, ...) X(F32, __VA_ARGS__) X(BF16, __VA_ARGS__) X(F16, __VA_ARGS__)
#define EACH_BLOCKWISE(X, ...) X(INT8, __VA_ARGS__) X(INT4, __VA_ARGS__) X(MXFP4, __VA_ARGS__)
#define EACH_GROUPED(X, ...) X(NVFP4, __VA_ARGS__) X(AFFINE4, __VA_ARGS__) X(AFFINE8, __VA_ARGS__)
#define EACH_SPLIT(...) EACH_BLOCKWISE(__VA_ARGS__) EACH_GROUPED(__VA_ARGS__)  // integer codes, whose scales lie apart
#define EACH_CODEBOOK(X, ...)                                                                  \
    X(IQ1_S, __VA_ARGS__) X(IQ1_M, __VA_ARGS__) X(IQ2_XXS, __VA_ARGS__) X(IQ2_XS, __VA_ARGS__) \
    X(IQ2_S, __VA_ARGS__) X(IQ3_XXS, __VA_ARGS__) X(IQ3_S, __VA_ARGS__)
#define EACH_GGUF(X, ...)                                                                                    \
    X(Q8_0, __VA_ARGS__) X(Q4_0, __VA_ARGS__) X(Q4_1, __VA_ARGS__) X(Q5_0, __VA_ARGS__) X(Q5_1, __VA_ARGS__) \
    X(IQ4_NL, __VA_ARGS__) X(MXFP4_GGUF, __VA_ARGS__) X(Q2_K, __VA_ARGS__) X(Q3_K, __VA_ARGS__)              \
    X(Q4_K, __VA_ARGS__) X(Q5_K, __VA_ARGS__) X(Q6_K, __VA_ARGS__) X(IQ4_XS, __VA_ARGS__)
#define EACH_INTEGER(...) EACH_SPLIT(__VA_ARGS__) EACH_GGUF(__VA_ARGS__)
#define WITH_DENSE_FORMAT(...) WITH_FORMAT(EACH_DENSE, __VA_ARGS__)
#define WITH_SPLIT_FORMAT(...) WITH_FORMAT(EACH_SPLIT, __VA_ARGS__)
#define WITH_GGUF_FORMAT(...) WITH_FORMAT(EACH_GGUF, __VA_ARGS__)
#define WITH_INTEGER_FORMAT(...) WITH_FORMAT(EACH_INTEGER, __VA_ARGS__)

ARGUMENTS(Dense,
    const char *data;  // NULL if absent
    Format format;
);

ARGUMENTS(Matrix,  // or a stack of them; strides are in bytes
    Format format;
    const char *data;
    i64 expert_stride, row_stride;
    const char *scales;  // if they lie apart, or else a codebook or NULL
    i64 scales_expert_stride, scales_row_stride;
    i64 group_shift;  // a block's number, shifted down by this, is its group's
);

typedef struct {
    const char *data, *scales;
    i64 group_shift;
} Row;

INLINE i64 element_bytes(Format format) { return format == F32 ? 4 : 2; }

// Of one block, or one group.
INLINE i64 scale_bytes(Format format) {
    if (format == FP8 || format == NF4) return 4;
    return is_affine(format) ? 8 : format == MXFP4 ? 1 : 2;
}

// How far into a row's scales those of a block lie.
INLINE i64 scales_at(Format format, i64 group_shift, i64 block) {
    if (format == NVFP4) return sizeof(float) + block * scale_bytes(format);
    return (is_blockwise(format) ? block : block >> group_shift) * scale_bytes(format);
}

// Of 32 values in a format that keeps no scales among them.
INLINE i64 block_bytes(Format format) {
    if (is_dense(format)) return BLOCK * element_bytes(format);
    return format == INT8 || format == AFFINE8 || format == FP8 ? BLOCK : BLOCK / 2;
}

INLINE Row row_of(const Matrix *m, i64 expert, i64 index) {
    Row row = {.data = m->data + expert * m->expert_stride + index * m->row_stride, .group_shift = m->group_shift};
    if (m->scales) row.scales = m->scales + expert * m->scales_expert_stride + index * m->scales_row_stride;
    return row;
}

INLINE vec load_dense(Format format, const char *data, i64 i) {
    if (format == F32) return load(data + 4 * i);
    return format == BF16 ? load_bf16(data + 2 * i) : load_f16(data + 2 * i);
}

// As load_some: lanes from `count` on are zero.
INLINE vec load_dense_some(Format format, const char *data, i64 i, i64 count) {
    if (count >= LANES) return load_dense(format, data, i);
    vec padded = load_bytes(data + i * element_bytes(format), count * element_bytes(format));
    return load_dense(format, (const char *)&padded, 0);
}

INLINE float element(Dense v, i64 i) { return load_dense_some(v.format, v.data, i, 1)[0]; }

INLINE void store_dense(Format format, char *data, i64 i, vec v) {
    if (format == F32) store(data + 4 * i, v);
    else if (format == BF16) store_halves(data + 2 * i, nearest_bf16(v));
    else store_f16(data + 2 * i, v);
}

INLINE void store_dense_some(Format format, char *data, i64 i, i64 count, vec v) {
    if (count >= LANES) return store_dense(format, data, i, v);
    char whole[BYTES];
    store_dense(format, whole, 0, v);
    memcpy(data + i * element_bytes(format), whole, count * element_bytes(format));
}

// What the sixteen codes of a 4-bit format stand for. MXFP4's values are doubled, which makes them whole numbers.
static const int8_t INT4_VALUES[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
static const int8_t MXFP4_VALUES[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// 2^(exponent - 127), of which the least is subnormal.
INLINE vec mxfp4_scales(uvec exponents) { return larger((vec)(exponents << 23), splat(0x1p-127f)); }

// E4M3's sign, exponent and mantissa, put in a float16's places, are this much less than its value.
#define E4M3_UNIT 256.0f

// The 16 codes at `data`, or 32 if those fill two vectors, over E4M3_UNIT.
#define FP8_STEP (LANES == 16 ? 32 : 16)
INLINE void load_fp8(const char *data, vec *values) {
    typedef int16_t shorts __attribute__((vector_size(BYTES)));
    vec bytes = in_each_piece(data);
    if (LANES == 16) bytes = with_piece(bytes, 0xC, data + 16);
    UNROLLED for (int i = 0; i < FP8_STEP / LANES; i += 2) {
        const uvec each_twice = ((uvec)lane_numbers() % 8 + 2 * (uint32_t)i) * 0x02020202 + 0x01010000;
        const uvec bits = (uvec)((shorts)shuffle_pieces((uvec)bytes, each_twice) >> 1) & 0xBF80BF80;
        values[i] = load_f16(&bits);
        values[i + 1] = load_f16((const char *)&bits + BYTES / 2);
    }
}

// NVFP4's scale in the low byte of each lane, times its row's factor. It suits the doubled values.
INLINE vec nvfp4_scales(uvec bytes, vec factors) { return widen_f16((bytes & 127) << 7) * (E4M3_UNIT / 2) * factors; }

// A block's values are codes * scale * block_unit. The unit is apart, because times a scale it could underflow.
INLINE float block_unit(Format format) {
    if (format == INT8) return 1;
    return format == INT4 ? NIBBLE_UNIT : NIBBLE_UNIT / 2;
}

// Of a blockwise format: fills `codes` with BLOCK_VECTORS vectors, and returns the scale.
INLINE vec load_block(Format format, Row row, i64 block, vec *codes) {
    const char *data = row.data + block * block_bytes(format);
    if (format == INT8) {
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) codes[i] = load_i8(data + i * LANES);
    } else {
        load_nibbles(data, format == INT4 ? INT4_VALUES : MXFP4_VALUES, codes);
    }
    if (format == MXFP4) return mxfp4_scales(splat_word((uint8_t)row.scales[block]));
    return splat_f16(((const uint16_t *)row.scales)[block]);
}

// out[i] = row[start + i], for i below count. In a packed format, start and count are whole blocks.
void widen_row(Format format, Row row, i64 start, i64 count, float *out);
void widen_from_codebook(Format format, Row row, i64 first, i64 blocks, float *out);
