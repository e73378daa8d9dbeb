#include "dots.h"

#include <unistd.h>

#define REGISTER_TOKENS 3  // so many have registers for their sums; more keep them in L1,
#define STEP_VECTORS 2     // and then hold this much of each row in registers

int has_large_l1;

#ifdef _SC_LEVEL1_DCACHE_SIZE
__attribute__((constructor)) static void measure_l1(void) {
    has_large_l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE) > 32 * 1024;
}
#endif

typedef struct {
    const Row *rows;
    const float *x;
    i64 x_row, width;
    Dots *out;
} Operands;

// `vectors` vectors of each row from word i, as tiles.h defines words, meet every token.
INLINE void dense_step(Format format, const int pairs, const int vectors, const Operands *p, i64 tokens, i64 i,
                       vec (*sums)[STREAMS]) {
    vec weights[STEP_VECTORS][STREAMS];
    UNROLLED for (int v = 0; v < vectors; v++)
        UNROLLED for (int r = 0; r < STREAMS; r++)
            weights[v][r] = load_dense(pairs ? F32 : format, p->rows[r].data, i + v * LANES);
    for (i64 t = 0; t < tokens; t++) {
        vec own[STREAMS];
        UNROLLED for (int r = 0; r < STREAMS; r++) own[r] = sums[t][r];
        UNROLLED for (int v = 0; v < vectors; v++) {
            vec inputs = load(p->x + t * p->x_row + i + v * LANES);
            UNROLLED for (int r = 0; r < STREAMS; r++)
                own[r] = pairs ? dot_pairs(own[r], weights[v][r], inputs) : madd(weights[v][r], inputs, own[r]);
        }
        UNROLLED for (int r = 0; r < STREAMS; r++) sums[t][r] = own[r];
    }
}

INLINE void sum_dense(Format format, const int pairs, const int vectors, i64 tokens, Operands p, vec (*sums)[STREAMS]) {
    const i64 words = pairs ? p.width / 2 : p.width;
    const i64 word_bytes = pairs ? 4 : element_bytes(format);
    const i64 step = max(vectors * LANES, 64 / word_bytes);  // whole cache lines
    for (i64 t = 0; t < tokens; t++) CLEAR((sums + t), 1, STREAMS);
    i64 i = 0;
    for (; i + step <= words; i += step) {
        UNROLLED for (int line = 0; line < step * word_bytes; line += 64)
            UNROLLED for (int r = 0; r < STREAMS; r++) prefetch_stream(p.rows[r].data + i * word_bytes + line);
        UNROLLED for (int j = 0; j < step; j += vectors * LANES)
            dense_step(format, pairs, vectors, &p, tokens, i + j, sums);
    }
    for (; i + LANES <= words; i += LANES) dense_step(format, pairs, 1, &p, tokens, i, sums);
    for (i64 t = 0; t < tokens; t++) sum4(sums[t][0], sums[t][1], sums[t][2], sums[t][3], p.out[t]);
}

// The inputs after the last whole vector.
NOINLINE void add_leftovers(Format format, int pairs, i64 tokens, Operands p) {
    for (i64 i = p.width - p.width % (pairs ? 2 * LANES : LANES); i < p.width; i++) {
        for (i64 t = 0; t < tokens; t++) {
            float input = element((Dense){(const char *)(p.x + t * p.x_row), pairs ? BF16 : F32}, i);
            for (int r = 0; r < STREAMS; r++) p.out[t][r] += input * element((Dense){p.rows[r].data, format}, i);
        }
    }
}

INLINE void dot_dense(Format format, const int pairs, i64 tokens, Operands p) {
    if (tokens <= REGISTER_TOKENS) {
        vec sums[REGISTER_TOKENS][STREAMS];
        if (tokens == 1) sum_dense(format, pairs, 1, 1, p, sums);
        else if (tokens == 2) sum_dense(format, pairs, 1, 2, p, sums);
        else if (tokens == 3) sum_dense(format, pairs, 1, 3, p, sums);
    } else {
        vec sums[MOST_DOT_TOKENS][STREAMS];
        sum_dense(format, pairs, STEP_VECTORS, tokens, p, sums);
    }
    if (p.width % (pairs ? 2 * LANES : LANES)) add_leftovers(format, pairs, tokens, p);
}

// FP8's scale is applied once for each group.
INLINE void sum_fp8(const int tokens, Operands p) {
    const i64 group = min((i64)BLOCK << p.rows[0].group_shift, p.width);
    vec sums[REGISTER_TOKENS][STREAMS], partial[REGISTER_TOKENS][STREAMS];
    CLEAR(sums, tokens, STREAMS);
    for (i64 start = 0, at = 0; start < p.width; start += group, at += scale_bytes(FP8)) {
        CLEAR(partial, tokens, STREAMS);
        NOT_UNROLLED for (i64 block = start; block < start + group; block += BLOCK) {
            const char *data[STREAMS];
            UNROLLED for (int r = 0; r < STREAMS; r++) data[r] = p.rows[r].data + block;
            if (block % 64 == 0) prefetch_streams(data, 64);
            UNROLLED for (int i = 0; i < BLOCK; i += FP8_STEP) {
                UNROLLED for (int r = 0; r < STREAMS; r++) {
                    vec codes[FP8_STEP / LANES];
                    load_fp8(data[r] + i, codes);
                    UNROLLED for (int t = 0; t < tokens; t++) {
                        const float *x = p.x + t * p.x_row + block + i;
                        UNROLLED for (int j = 0; j < FP8_STEP / LANES; j++)
                            partial[t][r] = madd(codes[j], load(x + j * LANES), partial[t][r]);
                    }
                }
            }
        }
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int r = 0; r < STREAMS; r++)
                sums[t][r] = madd(partial[t][r], load_splat(p.rows[r].scales + at), sums[t][r]);
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        sum4(sums[t][0], sums[t][1], sums[t][2], sums[t][3], p.out[t]);
        UNROLLED for (int r = 0; r < STREAMS; r++) p.out[t][r] *= E4M3_UNIT;
    }
}

INLINE void sum_packed(Format format, const int tokens, Operands p) {
    if (format == FP8) return sum_fp8(tokens, p);
    vec sums[REGISTER_TOKENS][STREAMS];
    CLEAR(sums, tokens, STREAMS);
    for (i64 block = 0; block < p.width / BLOCK; block++) {
        UNROLLED for (int r = 0; r < STREAMS; r++) {
            prefetch_stream(p.rows[r].data + block * block_bytes(format));
            vec codes[BLOCK_VECTORS];
            vec scale = load_block(format, p.rows[r], block, codes);
            UNROLLED for (int t = 0; t < tokens; t++) {
                const float *x = p.x + t * p.x_row + block * BLOCK;
                vec partial = codes[0] * load(x);
                UNROLLED for (int j = 1; j < BLOCK_VECTORS; j++) partial = madd(codes[j], load(x + j * LANES), partial);
                sums[t][r] = madd(partial, scale, sums[t][r]);
            }
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        sum4(sums[t][0], sums[t][1], sums[t][2], sums[t][3], p.out[t]);
        UNROLLED for (int r = 0; r < STREAMS; r++) p.out[t][r] *= block_unit(format);
    }
}

// A block of four rows fills the registers, so these are unpacked again for every three tokens.
INLINE void dot_packed(Format format, i64 tokens, Operands p) {
    for (; tokens > 0; tokens -= REGISTER_TOKENS) {
        if (tokens == 1) sum_packed(format, 1, p);
        else if (tokens == 2) sum_packed(format, 2, p);
        else sum_packed(format, 3, p);
        if (tokens <= REGISTER_TOKENS) break;
        p.x += REGISTER_TOKENS * p.x_row;
        p.out += REGISTER_TOKENS;
    }
}

// The other formats are widened first, a stretch of each row at a time.
#define STRETCH 512
static void dot_widened(Format format, i64 tokens, Operands p) {
    float wide[STREAMS][STRETCH] __attribute__((aligned(64)));
    Row rows[STREAMS];
    Dots dots[MOST_DOT_TOKENS];
    memset(p.out, 0, tokens * sizeof(Dots));
    for (i64 start = 0; start < p.width; start += STRETCH) {
        const i64 count = min(STRETCH, p.width - start);
        for (int r = 0; r < STREAMS; r++) {
            widen_row(format, p.rows[r], start, count, wide[r]);
            rows[r] = (Row){.data = (const char *)wide[r]};
        }
        dot_rows(F32, rows, p.x + start, p.x_row, tokens, count, dots);
        for (i64 t = 0; t < tokens; t++)
            UNROLLED for (int r = 0; r < STREAMS; r++) p.out[t][r] += dots[t][r];
    }
}

void dot_rows(Format format, const Row *rows, const float *x, i64 x_row, i64 tokens, i64 width, Dots *out) {
    Operands p = {.rows = rows, .x = x, .x_row = x_row, .width = width, .out = out};
    if (is_dense(format)) WITH_DENSE_FORMAT(format, dot_dense, 0, tokens, p);
    else if (is_blockwise(format)) WITH_FORMAT(EACH_BLOCKWISE, format, dot_packed, tokens, p);
    else if (format == FP8) dot_packed(FP8, tokens, p);
    else dot_widened(format, tokens, p);
}

void dot_bf16_rows(const Row *rows, const float *x, i64 x_row, i64 tokens, i64 width, Dots *out) {
    dot_dense(BF16, 1, tokens, (Operands){.rows = rows, .x = x, .x_row = x_row, .width = width, .out = out});
}
