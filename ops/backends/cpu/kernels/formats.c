// Reading rows of any stored format as float32.
#include "formats_gguf.h"

EXPORT const char format_names[] =
    "float32 bfloat16 float16 int8 int4 mxfp4 nvfp4 affine4 affine8 "
    "q8_0 q4_0 q4_1 q5_0 q5_1 iq4_nl mxfp4_gguf q2_k q3_k q4_k q5_k q6_k iq4_xs "
    "fp8 nf4 iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s";

INLINE void widen_dense(Format format, Row row, i64 start, i64 count, float *out) {
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) store(out + i, load_dense(format, row.data, start + i));
    if (i < count) store_some(out + i, count - i, load_dense_some(format, row.data, start + i, count - i));
}

INLINE void widen_blockwise(Format format, Row row, i64 start, i64 count, float *out) {
    for (i64 i = 0; i < count; i += BLOCK) {
        vec codes[BLOCK_VECTORS];
        vec scale = load_block(format, row, (start + i) / BLOCK, codes);
        UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++)
            store(out + i + j * LANES, codes[j] * block_unit(format) * scale);
    }
}

INLINE void widen_nf4(const uint8_t *pairs, float scale, float *out) {
    static const float values[16] = {
        -1.0f,      -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
        0.0795803f, 0.1609302f,  0.2461123f,   0.33791524f, 0.44070983f,  0.562617f,    0.72295684f,   1.0f,
    };
#if defined(USE_AVX2) || defined(USE_AVX512)  // each half of the table fills a register, and the top bit picks one
    const __m256 low = _mm256_loadu_ps(values) * scale, high = _mm256_loadu_ps(values + 8) * scale;
    UNROLLED for (int i = 0; i < BLOCK; i += 8) {
        const __m256i word = (__m256i)_mm256_broadcast_ss((const float *)(pairs + i / 2));
        const __m256i codes = _mm256_srlv_epi32(word, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
        const __m256 is_high = (__m256)_mm256_slli_epi32(codes, 28);
        const __m256 if_low = _mm256_permutevar8x32_ps(low, codes), if_high = _mm256_permutevar8x32_ps(high, codes);
        _mm256_storeu_ps(out + i, _mm256_blendv_ps(if_low, if_high, is_high));
    }
#else
    UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
        vec codes;
        UNROLLED for (int j = 0; j < LANES; j++) codes[j] = values[pairs[(i + j) / 2] >> j % 2 * 4 & 15];
        store(out + i, codes * scale);
    }
#endif
}

INLINE void widen_block(Format format, Row row, i64 block, float *out) {
    static const int8_t unsigned_values[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const char *data = row.data + block * block_bytes(format);
    const char *scales = row.scales + scales_at(format, row.group_shift, block);
    if (format == NF4) return widen_nf4((const uint8_t *)data, *(const float *)scales, out);
    vec codes[BLOCK_VECTORS];
    if (format == AFFINE4) load_nibbles(data, unsigned_values, codes);
    if (format == NVFP4) load_nibbles(data, MXFP4_VALUES, codes);
    UNROLLED for (int i = 0; format == FP8 && i < BLOCK; i += FP8_STEP) load_fp8(data + i, codes + i / LANES);
    UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
        vec values;
        if (format == FP8) {
            values = codes[j] * (load_splat(scales) * E4M3_UNIT);
        } else if (format == NVFP4) {
            const uvec small = splat_word((uint8_t)scales[j * LANES / HALF]);
            values = codes[j] * NIBBLE_UNIT * nvfp4_scales(small, load_splat(row.scales));
        } else {
            vec whole = format == AFFINE4 ? codes[j] * NIBBLE_UNIT : load_i8(data + j * LANES);
            if (format == AFFINE8) whole = choose(whole < 0, whole + 256, whole);
            values = madd(whole, load_splat(scales), load_splat(scales + sizeof(float)));
        }
        store(out + j * LANES, values);
    }
}

INLINE void widen_grouped(Format format, Row row, i64 start, i64 count, float *out) {
    for (i64 i = 0; i < count; i += BLOCK) widen_block(format, row, (start + i) / BLOCK, out + i);
}

// So many blocks from `first`, which may lie inside a step.
INLINE void widen_gguf(Format format, const char *row, i64 first, i64 blocks, float *out) {
    const i64 stop = first + blocks;
    const Type type = TYPES[format];
    const float bias = has_byte_codes(format) ? 0 : code_bias(format);
    for (i64 block = first - first % STEP_BLOCKS; block < stop; block += STEP_BLOCKS) {
        const char *data = row + stored_bytes(format, block);
        const char *rows[4] = {data, data, data, data};
        const i64 count = min(STEP_BLOCKS, stop - block);
        const Header header = step_header(format, rows, count);
        const Scales s = step_scales(format, &header, block % type.blocks);
        uvec codes[2];
        load_codes(format, data, block % type.blocks, count, codes);
        UNROLLED for (int half = 0; half < 2; half++) {
            if (has_byte_codes(format)) codes[half] ^= in_each_byte(BYTE_BIAS);
            NOT_UNROLLED for (i64 b = max(first - block, 0); b < count; b++) {
                float *to = out + (block + b - first) * BLOCK + half * HALF;
                UNROLLED for (int i = 0; i < HALF; i += LANES) {
                    vec values = (load_i8((const char *)&codes[half] + b * HALF + i) - bias) * s.scales[half][4 * b];
                    store(to + i, type.has_mins ? values + s.mins[half][4 * b] : values);
                }
            }
        }
    }
}

void widen_row(Format format, Row row, i64 start, i64 count, float *out) {
    if (is_dense(format)) WITH_DENSE_FORMAT(format, widen_dense, row, start, count, out);
    else if (is_gguf(format)) WITH_GGUF_FORMAT(format, widen_gguf, row.data, start / BLOCK, count / BLOCK, out);
    else if (has_codebook(format)) widen_from_codebook(format, row, start / BLOCK, count / BLOCK, out);
    else if (is_blockwise(format)) WITH_FORMAT(EACH_BLOCKWISE, format, widen_blockwise, row, start, count, out);
    else if (format == FP8) widen_grouped(FP8, row, start, count, out);
    else if (format == NF4) widen_grouped(NF4, row, start, count, out);
    else WITH_FORMAT(EACH_GROUPED, format, widen_grouped, row, start, count, out);
}

ARGUMENTS(Gather,
    Matrix shard;  // a table, or those of its rows that begin at `first`. Ids in other shards are passed over.
    i64 first, shard_rows;
    i64 table_rows, width;
    const i64 *ids;
    i64 count;
    double scale;
    float *out;  // [count, width]
);

KERNEL(gather_rows, Gather,
       if_known(is_dense(a->shard.format) || is_packed(a->shard.format), row_tasks(a->count, a->width))) {
    EACH_ROW(row, task, a->count, a->width) {
        float *out = a->out + row * a->width;
        float scale = a->scale;
        i64 id = a->ids[row];
        if (id < 0 || id >= a->table_rows) scale = NAN;  // ops check ids, but cannot while a step is replayed
        else if (id < a->first || id >= a->first + a->shard_rows) continue;
        else widen_row(a->shard.format, row_of(&a->shard, 0, id - a->first), 0, a->width, out);
        if (scale == 1) continue;
        for (i64 i = 0; i < a->width; i++) out[i] *= scale;
    }
}
