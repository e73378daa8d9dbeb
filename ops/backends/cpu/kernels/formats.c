// Reading rows of any stored format as float32.
#include "formats.h"

EXPORT const char format_names[] = "float32 bfloat16 float16 int8 int4 mxfp4";

INLINE void widen_dense(Format format, Row row, i64 start, i64 count, float *out) {
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) store(out + i, load_dense(format, row.data, start + i));
    if (i < count) store_some(out + i, count - i, load_dense_some(format, row.data, start + i, count - i));
}

INLINE void widen_packed(Format format, Row row, i64 start, i64 count, float *out) {
    for (i64 i = 0; i < count; i += BLOCK) {
        vec codes[BLOCK_VECTORS];
        vec scale = load_block(format, row, (start + i) / BLOCK, codes);
        UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++)
            store(out + i + j * LANES, codes[j] * block_unit(format) * scale);
    }
}

void widen_row(Format format, Row row, i64 start, i64 count, float *out) {
    if (is_dense(format)) WITH_DENSE_FORMAT(format, widen_dense, row, start, count, out);
    else WITH_PACKED_FORMAT(format, widen_packed, row, start, count, out);
}

ARGUMENTS(Gather,
    Matrix table;
    i64 table_rows, width;
    const i64 *ids;
    i64 count;
    double scale;
    float *out;  // [count, width]
);

KERNEL(gather_rows, Gather,
       if_known(is_dense(a->table.format) || is_packed(a->table.format), row_tasks(a->count, a->width))) {
    EACH_ROW(row, task, a->count, a->width) {
        float *out = a->out + row * a->width;
        float scale = a->scale;
        i64 id = a->ids[row];
        if (id < 0 || id >= a->table_rows) scale = NAN;  // ops check ids, but cannot while a step is replayed
        else widen_row(a->table.format, row_of(&a->table, 0, id), 0, a->width, out);
        if (scale == 1) continue;
        for (i64 i = 0; i < a->width; i++) out[i] *= scale;
    }
}
