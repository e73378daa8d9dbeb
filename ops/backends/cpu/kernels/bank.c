// Each row's own LoRA pair, out of a bank. It reads no other pair, so it costs the same however many the bank holds.
#include "formats.h"

ARGUMENTS(Update,
    const float *x;  // [rows, width]
    i64 rows, width, row_stride;
    Dense a, b;  // [experts, ranks, width] and [experts, ranks, outputs], in one format
    i64 experts, ranks, outputs;
    const float *scales;  // [ranks]
    const i64 *starts;    // [slot_count + 1]
    i64 slot_count;
    const i64 *slots;             // of each token
    const i64 *tokens, *offsets;  // NULL, unless the rows are sorted by expert
    float *y;                     // [rows, outputs]
);

#define AT_ONCE 4  // ranks

INLINE i64 expert_of_row(const Update *u, i64 row) {
    i64 expert = 0;
    while (u->offsets && expert + 1 < u->experts && u->offsets[expert + 1] <= row) expert++;
    return expert;
}

// A rank's row is too short for the processor to see a stream in it, so the next turn's rows are asked for by hand.
INLINE vec load_rank(Format format, const char *row, i64 i, i64 length) {
    __builtin_prefetch(row + (AT_ONCE * length + i) * element_bytes(format), 0, 2);
    return load_dense_some(format, row, i, length - i);
}

// y += scale * (x Aᵀ) Bᵀ, for `count` ranks from `first` on.
INLINE void add_ranks(Format format, const Update u, i64 row, i64 expert, i64 first, i64 count) {
    const char *a[AT_ONCE], *b[AT_ONCE];
    UNROLLED for (int r = 0; r < AT_ONCE; r++) {
        i64 rank = expert * u.ranks + first + min(r, count - 1);
        a[r] = u.a.data + rank * u.width * element_bytes(format);
        b[r] = u.b.data + rank * u.outputs * element_bytes(format);
    }

    const float *x = u.x + row * u.row_stride;
    vec sums[1][AT_ONCE];
    CLEAR(sums, 1, AT_ONCE);
    EACH_VECTOR(i, u.width) {
        vec value = load_some(x + i, u.width - i, 0);
        UNROLLED for (int r = 0; r < AT_ONCE; r++)
            sums[0][r] = madd(value, load_rank(format, a[r], i, u.width), sums[0][r]);
    }
    float low_rank[AT_ONCE];
    sum4(sums[0][0], sums[0][1], sums[0][2], sums[0][3], low_rank);
    vec factors[AT_ONCE];
    UNROLLED for (int r = 0; r < AT_ONCE; r++) factors[r] = splat(r < count ? low_rank[r] * u.scales[first + r] : 0);

    float *y = u.y + row * u.outputs;
    EACH_VECTOR(i, u.outputs) {
        vec total = load_some(y + i, u.outputs - i, 0);
        UNROLLED for (int r = 0; r < AT_ONCE; r++)
            total = madd(factors[r], load_rank(format, b[r], i, u.outputs), total);
        store_some(y + i, u.outputs - i, total);
    }
}

KERNEL(add_update, Update, if_known(is_dense(a->a.format) && a->b.format == a->a.format, a->rows)) {
    const i64 slot = a->slots[a->tokens ? a->tokens[task] : task];
    if (slot < 0 || slot >= a->slot_count) return;
    const i64 expert = expert_of_row(a, task);
    const i64 stop = a->starts[slot + 1];
    for (i64 first = a->starts[slot]; first < stop; first += AT_ONCE)
        WITH_DENSE_FORMAT(a->a.format, add_ranks, *a, task, expert, first, stop - first);
}

ARGUMENTS(OwnRanks,
    const float *x;  // [tokens * heads, ranks]
    i64 rows, width, row_stride, heads;
    const float *scales;  // [ranks]
    const i64 *starts;    // [slot_count + 1]
    i64 slot_count;
    const i64 *slots;  // of each token
    float *out;        // x scaled at the ranks of each token's pair, and zero at all others
);

KERNEL(own_ranks, OwnRanks, row_tasks(a->rows, a->width)) {
    EACH_ROW(row, task, a->rows, a->width) {
        const i64 slot = a->slots[row / a->heads];
        const float *x = a->x + row * a->row_stride;
        float *out = a->out + row * a->width;
        memset(out, 0, a->width * sizeof(float));
        if (slot < 0 || slot >= a->slot_count) continue;
        for (i64 r = a->starts[slot]; r < a->starts[slot + 1]; r++) out[r] = x[r] * a->scales[r];
    }
}
