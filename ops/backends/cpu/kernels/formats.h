// Reading and writing values as they are stored. ops/formats.py describes the block formats.
#pragma once
#include "kernel.h"

typedef i64 Format;
enum {  // in the order of format_names, from which Python takes the numbers
    F32, BF16, F16,
    INT8, INT4, MXFP4,
    Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4_GGUF, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS,
    FORMATS
};

#define BLOCK 32
#define BLOCK_VECTORS (BLOCK / LANES)

INLINE int is_dense(Format format) { return format == F32 || format == BF16 || format == F16; }
INLINE int is_packed(Format format) { return format >= INT8 && format < FORMATS; }
INLINE int is_gguf(Format format) { return format >= Q8_0 && format < FORMATS; }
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
#define EACH_SPLIT(X, ...) X(INT8, __VA_ARGS__) X(INT4, __VA_ARGS__) X(MXFP4, __VA_ARGS__)  // their scales lie apart
#define EACH_GGUF(X, ...)                                                                                    \
    X(Q8_0, __VA_ARGS__) X(Q4_0, __VA_ARGS__) X(Q4_1, __VA_ARGS__) X(Q5_0, __VA_ARGS__) X(Q5_1, __VA_ARGS__) \
    X(IQ4_NL, __VA_ARGS__) X(MXFP4_GGUF, __VA_ARGS__) X(Q2_K, __VA_ARGS__) X(Q3_K, __VA_ARGS__)              \
    X(Q4_K, __VA_ARGS__) X(Q5_K, __VA_ARGS__) X(Q6_K, __VA_ARGS__) X(IQ4_XS, __VA_ARGS__)
#define EACH_PACKED(...) EACH_SPLIT(__VA_ARGS__) EACH_GGUF(__VA_ARGS__)
#define WITH_DENSE_FORMAT(...) WITH_FORMAT(EACH_DENSE, __VA_ARGS__)
#define WITH_SPLIT_FORMAT(...) WITH_FORMAT(EACH_SPLIT, __VA_ARGS__)
#define WITH_GGUF_FORMAT(...) WITH_FORMAT(EACH_GGUF, __VA_ARGS__)
#define WITH_PACKED_FORMAT(...) WITH_FORMAT(EACH_PACKED, __VA_ARGS__)

ARGUMENTS(Dense,
    const char *data;  // NULL if absent
    Format format;
);

ARGUMENTS(Matrix,  // or a stack of them; strides are in bytes
    Format format;
    const char *data;
    i64 expert_stride, row_stride;
    const char *scales;  // NULL unless they lie apart
    i64 scales_expert_stride, scales_row_stride;
);

typedef struct {
    const char *data, *scales;
} Row;

INLINE i64 element_bytes(Format format) { return format == F32 ? 4 : 2; }
INLINE i64 scale_bytes(Format format) { return format == MXFP4 ? 1 : 2; }

// Of 32 values in a dense or a split format, without their scale.
INLINE i64 block_bytes(Format format) {
    if (is_dense(format)) return BLOCK * element_bytes(format);
    return format == INT8 ? BLOCK : BLOCK / 2;
}

INLINE Row row_of(const Matrix *m, i64 expert, i64 index) {
    Row row = {.data = m->data + expert * m->expert_stride + index * m->row_stride};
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

// A block's values are codes * scale * block_unit. The unit is apart, because times a scale it could underflow.
INLINE float block_unit(Format format) {
    if (format == INT8) return 1;
    return format == INT4 ? NIBBLE_UNIT : NIBBLE_UNIT / 2;
}

// Fills `codes` with BLOCK_VECTORS vectors, and returns the scale.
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
