// Reading weights as they are stored. ops/packed.py describes the block formats.
#pragma once
#include "vector.h"

enum { F32, BF16, F16, INT8, INT4, MXFP4 };
#define BLOCK 32
#define BLOCK_VECTORS (BLOCK / LANES)

// Calls function(format, ...) with the format as a constant, so that each gets its own compiled loop.
#define WITH_DENSE_FORMAT(format, function, ...) \
    (format == F32 ? function(F32, __VA_ARGS__)  \
                   : format == BF16 ? function(BF16, __VA_ARGS__) : function(F16, __VA_ARGS__))
#define WITH_BLOCK_FORMAT(format, function, ...)  \
    (format == INT8 ? function(INT8, __VA_ARGS__) \
                    : format == INT4 ? function(INT4, __VA_ARGS__) : function(MXFP4, __VA_ARGS__))

typedef struct {
    const char *data;  // NULL if absent
    i64 format;
} Dense;

typedef struct {  // strides are in bytes
    i64 format;
    const char *data;
    i64 expert_stride, row_stride;
    const char *scales;
    i64 scales_expert_stride, scales_row_stride;
} Matrix;

typedef struct {
    const char *data, *scales;
} Row;

INLINE i64 element_bytes(i64 format) { return format == F32 ? 4 : 2; }
INLINE i64 block_bytes(i64 format) { return format == INT8 ? BLOCK : BLOCK / 2; }

INLINE Row row_of(const Matrix *m, i64 expert, i64 row) {
    const char *data = m->data + expert * m->expert_stride + row * m->row_stride;
    return (Row){data, m->scales ? m->scales + expert * m->scales_expert_stride + row * m->scales_row_stride : NULL};
}

INLINE vec load_dense(i64 format, const char *data, i64 i) {
    return format == F32 ? load(data + 4 * i) : format == BF16 ? load_bf16(data + 2 * i) : load_f16(data + 2 * i);
}

// As load_some: lanes from `count` on are zero.
INLINE vec load_dense_some(i64 format, const char *data, i64 i, i64 count) {
    if (count >= LANES) return load_dense(format, data, i);
    vec padded = load_bytes(data + i * element_bytes(format), count * element_bytes(format));
    return load_dense(format, (const char *)&padded, 0);
}

INLINE float element(Dense v, i64 i) {
    if (v.format == F32) return ((const float *)v.data)[i];
    uint16_t bits = ((const uint16_t *)v.data)[i];
    return v.format == F16 ? from_f16(bits) : ((vec)(uvec){(uint32_t)bits << 16})[0];
}

// A block's values are codes * scale * block_unit. The unit is apart, because times a scale it could underflow.
INLINE float block_unit(i64 format) { return format == INT8 ? 1 : format == INT4 ? NIBBLE_UNIT : NIBBLE_UNIT / 2; }

extern const uint32_t mxfp4_scales[256];  // the bits of 2^(i - 127)

INLINE vec load_block(i64 format, Row row, i64 block, vec *codes) {
    static const int8_t int4[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    static const int8_t doubled_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const char *data = row.data + block * block_bytes(format);
    if (format == INT8) {
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) codes[i] = load_i8(data + i * LANES);
    } else {
        load_nibbles(data, format == INT4 ? int4 : doubled_e2m1, codes);
    }
    if (format == MXFP4) return (vec)(mxfp4_scales[(uint8_t)row.scales[block]] + (uvec){0});
    return splat_f16(((const uint16_t *)row.scales)[block]);
}

// out[i] = row[start + i], for i below count. In a block format, start and count are whole blocks.
void widen_row(i64 format, Row row, i64 start, i64 count, float *out);
