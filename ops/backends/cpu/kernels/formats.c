// Converting between the stored formats and float32.
#include "formats.h"

#include "functions.h"
#include "kernel.h"

#define POWERS_4(i) (i) ? (uint32_t)(i) << 23 : 1u << 22, (i + 1u) << 23, (i + 2u) << 23, (i + 3u) << 23
#define POWERS_16(i) POWERS_4(i), POWERS_4(i + 4), POWERS_4(i + 8), POWERS_4(i + 12)
#define POWERS_64(i) POWERS_16(i), POWERS_16(i + 16), POWERS_16(i + 32), POWERS_16(i + 48)
const uint32_t mxfp4_scales[256] = {POWERS_64(0), POWERS_64(64), POWERS_64(128), POWERS_64(192)};

INLINE void widen_dense(i64 format, Row row, i64 start, i64 count, float *out) {
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) store(out + i, load_dense(format, row.data, start + i));
    if (i < count) store_some(out + i, count - i, load_dense_some(format, row.data, start + i, count - i));
}

INLINE void widen_blocks(i64 format, Row row, i64 start, i64 count, float *out) {
    for (i64 i = 0; i < count; i += BLOCK) {
        vec codes[BLOCK_VECTORS], scale = load_block(format, row, (start + i) / BLOCK, codes);
        UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) store(out + i + j * LANES, codes[j] * block_unit(format) * scale);
    }
}

void widen_row(i64 format, Row row, i64 start, i64 count, float *out) {
    if (format < INT8) WITH_DENSE_FORMAT(format, widen_dense, row, start, count, out);
    else WITH_BLOCK_FORMAT(format, widen_blocks, row, start, count, out);
}

typedef struct {
    Matrix table;
    i64 table_rows, width;
    const i64 *ids;
    i64 count;
    double scale;
    float *out;
} Gather;

KERNEL(gather_rows, Gather, row_tasks(a->count, a->width)) {
    EACH_ROW(row, a->count, a->width) {
        float *out = a->out + row * a->width, scale = a->scale;
        i64 id = a->ids[row];
        if (id < 0 || id >= a->table_rows) scale = NAN;  // ops check ids, but cannot while a step is replayed
        else widen_row(a->table.format, row_of(&a->table, 0, id), 0, a->width, out);
        if (scale != 1)
            for (i64 i = 0; i < a->width; i++) out[i] *= scale;
    }
}

// The same choice of scales as in portable/quantize.py.
typedef struct {
    Dense values;
    i64 blocks, format;
    const float *reaches;
    i64 reach_count;
    uint8_t *codes;
    uint16_t *scales;
} Quantize;

INLINE vec nearest_codes(vec values, float scale, float low, float high) {
    return scale == 0 ? splat(0) : rounded(smaller(larger(values / scale, splat(low)), splat(high)));
}

static float best_int4_scale(const Quantize *a, const vec *values, float extreme) {
    float scale = extreme / -8, best = 0;
    for (i64 try = 0; try < a->reach_count; try++) {
        float tried = from_f16(to_f16(extreme / -a->reaches[try])), sums[4];
        vec overlap = {0}, squares = {0};
        UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
            vec codes = nearest_codes(values[j], tried, -8, 7), weighted = codes * values[j] * values[j];
            overlap += weighted * values[j], squares += weighted * codes;
        }
        sum4(overlap, squares, overlap, squares, sums);
        float fitted = sums[0] / (sums[1] > 1e-30f ? sums[1] : 1e-30f);
        int better = fitted * sums[0] > best;
        best = better ? fitted * sums[0] : best, scale = better ? fitted : scale;
    }
    return scale;
}

KERNEL(quantize, Quantize, row_tasks(a->blocks, BLOCK)) {
    EACH_ROW(block, a->blocks, BLOCK) {
        vec values[BLOCK_VECTORS], top = {0}, bottom = {0}, poison = {0};
        for (int j = 0; j < BLOCK_VECTORS; j++) {
            values[j] = load_dense(a->values.format, a->values.data, block * BLOCK + j * LANES);
            top = larger(top, values[j]), bottom = larger(bottom, -values[j]), poison += values[j] * 0;
        }
        float extreme = largest(top) >= largest(bottom) ? largest(top) : -largest(bottom);
        int int8 = a->format == INT8;
        a->scales[block] = to_f16((int8 ? fabsf(extreme) / 127 : best_int4_scale(a, values, extreme)) + sum(poison));
        float scale = from_f16(a->scales[block]), codes[BLOCK];
        if (!isfinite(scale)) continue;  // the op refuses the matrix
        for (int j = 0; j < BLOCK_VECTORS; j++)
            store(codes + j * LANES, nearest_codes(values[j], scale, int8 ? -127 : -8, int8 ? 127 : 7));
        uint8_t *out = a->codes + block * block_bytes(a->format);
        if (int8)
            for (int i = 0; i < BLOCK; i++) out[i] = (int)codes[i];
        else
            for (int i = 0; i < BLOCK / 2; i++) out[i] = (int)(codes[2 * i] + 16 * codes[2 * i + 1] + 0x88);
    }
}
