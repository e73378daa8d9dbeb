// The integer matmul for few tokens. Lanes run along the inputs of four rows, as in dots.h.
#include "integer.h"

// One step of the four rows, unpacked once for all the tokens.
typedef struct {
    uvec halves[STREAMS][2];  // biased, and split as a Run's codes are
    Scales s;                 // lane 4b + r is that of row r's block b
} Weights;

INLINE vec gather_scales(Format format, const Row *rows, i64 block) {
    if (format != MXFP4) {
        const uint16_t *scales[STREAMS];
        UNROLLED for (int r = 0; r < STREAMS; r++) scales[r] = (const uint16_t *)rows[r].scales + block;
        return gather_f16(scales);
    }
    vec words = {0};
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        uint32_t word = 0;
        memcpy(&word, rows[r].scales + block, LANES / 4);
        words = choose(lane_numbers() % 4 == r, (vec)splat_word(word), words);
    }
    return mxfp4_scales((uvec)words >> (uvec)(lane_numbers() / 4 * 8) & 255);
}

INLINE void unpack(Format format, const Row *rows, i64 block, Weights *w) {
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        const char *data = rows[r].data + block * block_bytes(format);
        if (block_bytes(format) == BLOCK) {
            split_blocks(data, w->halves[r]);
        } else if (format == NVFP4) {  // a half's eight bytes, twice: for their low nibbles, and for their high ones
            const uvec word = (uvec)lane_numbers() % 4;
            UNROLLED for (uint32_t half = 0; half < 2; half++) {
                const uvec places = 0x03020100 + (2 * half + word % 2) * 0x04040404;
                w->halves[r][half] = low_nibbles(shuffle_pieces((uvec)load(data), places) >> word / 2 * 4);
            }
        } else {
            w->halves[r][0] = low_nibbles((uvec)load(data));
            w->halves[r][1] = high_nibbles((uvec)load(data));
        }
        UNROLLED for (int half = 0; half < 2; half++) w->halves[r][half] = biased(format, w->halves[r][half]);
    }
    if (is_blockwise(format)) w->s.scales[0] = gather_scales(format, rows, block);
}

// Each row's sums lie in four lanes a block, each of so many products. They meet in one vector, as the scales lie.
INLINE ivec merge_rows(Format format, const int products, const ivec *dots) {
    ivec pairs[2];
    UNROLLED for (int i = 0; i < 2; i++) {
        const ivec *two = dots + 2 * i;
        pairs[i] = fit_short(format, products) ? add_short_pairs(two[0], two[1]) : add_pairs(two[0], two[1]);
    }
    return fit_short(format, 2 * products) ? add_short_pairs(pairs[0], pairs[1]) : add_pairs(pairs[0], pairs[1]);
}

INLINE vec add_token(Format format, const Weights *w, const Run *x, i64 block, vec sum) {
    const int halves = 2 / parts_of(format);  // that share a scale
    UNROLLED for (int part = 0; part < parts_of(format); part++) {
        ivec dots[STREAMS];
        UNROLLED for (int r = 0; r < STREAMS; r++) {
            dots[r] = (ivec){0};
            UNROLLED for (int half = part; half < part + halves; half++)
                dots[r] = dot_codes(format, dots[r], w->halves[r][half], (uvec)load(x->halves[half][block]));
            dots[r] = whole_sum(format, dots[r]);
        }
        vec whole = to_float(merge_rows(format, 4 * halves, dots));
        if (code_bias(format)) whole += spread(x->offsets[part] + block);
        if (TYPES[format].has_mins) sum = madd(w->s.mins[part], spread(x->offsets[part] + block), sum);
        sum = madd(whole, w->s.scales[part] * spread(x->scales + block), sum);
    }
    return sum;
}

// Block `block` of the rows meets block `at` of each token's run.
INLINE void dot_step(Format format, const Row *rows, i64 block, const Run *x, i64 at, i64 tokens, vec *sums) {
    Weights w;
    unpack(format, rows, block, &w);
    if (!is_blockwise(format)) w.s = grouped_scales(format, rows, block, STEP_BLOCKS);
    NOT_UNROLLED for (i64 t = 0; t < tokens; t++) sums[t] = add_token(format, &w, x + t, at, sums[t]);
}

// Less than a step is left at the end of the rows: read a padded copy.
INLINE void last_dot_step(Format format, const Row *rows, i64 block, i64 left, const Run *x, i64 tokens, vec *sums) {
    vec data[STREAMS][2], scales[STREAMS];
    Row copies[STREAMS];
    const i64 bytes = left * block_bytes(format);
    UNROLLED for (int r = 0; r < STREAMS; r++) {
        const char *stored = rows[r].data + block * block_bytes(format);
        data[r][0] = load_bytes_some(stored, bytes);
        data[r][1] = bytes > BYTES ? load_bytes(stored + BYTES, bytes - BYTES) : splat(0);
        if (is_blockwise(format))
            scales[r] = load_bytes(rows[r].scales + block * scale_bytes(format), left * scale_bytes(format));
        copies[r] = (Row){.data = (char *)data[r], .scales = (char *)&scales[r]};
    }
    Weights w;
    unpack(format, copies, 0, &w);
    if (!is_blockwise(format)) w.s = grouped_scales(format, rows, block, left);
    NOT_UNROLLED for (i64 t = 0; t < tokens; t++) sums[t] = add_token(format, &w, x + t, block % RUN_BLOCKS, sums[t]);
}

INLINE void prefetch_step(Format format, const Row *rows, i64 block) {
    UNROLLED for (int line = 0; line < STEP_BLOCKS * block_bytes(format); line += 64)
        UNROLLED for (int r = 0; r < STREAMS; r++) prefetch_stream(rows[r].data + block * block_bytes(format) + line);
}

INLINE void add_split_rows(Format format, const IntegerMatmul *a, i64 token, i64 tokens, const Row *rows, vec *sums) {
    const i64 blocks = a->m.inputs / BLOCK;
    const i64 whole = blocks - blocks % STEP_BLOCKS;
    for (i64 first = 0; first < whole; first += RUN_BLOCKS) {
        const Run *x = run_of(a, token, first);
        UNROLLED for (int r = 0; r < STREAMS; r++)
            __builtin_prefetch(rows[r].scales + scales_at(format, rows[0].group_shift, first) + 256);
        NOT_UNROLLED for (i64 block = first; block < min(first + RUN_BLOCKS, whole); block += STEP_BLOCKS) {
            prefetch_step(format, rows, block);
            dot_step(format, rows, block, x, block - first, tokens, sums);
        }
    }
    const i64 left = STEP_BLOCKS == 2 ? 1 : blocks - whole;  // a constant, where it can be
    if (whole < blocks) last_dot_step(format, rows, whole, left, run_of(a, token, whole), tokens, sums);
}

// A stride is what one header serves: a stored block of eight, or a step's worth of blocks that are stored alone.
INLINE i64 stride_blocks(Format format) { return max(TYPES[format].blocks, STEP_BLOCKS); }

// The stride at each row's `data`, of which `count` blocks exist, meets each token's run from block `at`.
INLINE void dot_stride(Format format, const char *const *data, i64 count, const Run *x, i64 at, i64 tokens, vec *sums) {
    const Header header = step_header(format, data, count);
    UNROLLED_IF_WIDE for (int b = 0; b < stride_blocks(format); b += STEP_BLOCKS) {
        Weights w;
        w.s = step_scales(format, &header, b);
        UNROLLED for (int r = 0; r < STREAMS; r++) load_codes(format, data[r], b, count, w.halves[r]);
        NOT_UNROLLED for (i64 t = 0; t < tokens; t++) sums[t] = add_token(format, &w, x + t, at + b, sums[t]);
    }
}

INLINE void add_gguf_rows(Format format, const IntegerMatmul *a, i64 token, i64 tokens, const Row *rows, vec *sums) {
    const i64 stride = stride_blocks(format);
    const i64 bytes = stored_bytes(format, stride);
    const char *data[STREAMS];
    UNROLLED for (int r = 0; r < STREAMS; r++) data[r] = rows[r].data;
    const Run *x = run_of(a, token, 0);
    i64 at = 0;
    i64 left = a->m.inputs / BLOCK;
    NOT_UNROLLED for (; left >= stride; left -= stride) {
        prefetch_streams(data, bytes);
        dot_stride(format, data, stride, x, at, tokens, sums);
        UNROLLED for (int r = 0; r < STREAMS; r++) {
            data[r] += bytes;
            IN_REGISTER(data[r]);
        }
        at = (at + stride) & (RUN_BLOCKS - 1);
        if (!at) x += a->m.tokens;
    }
    // The blocks that do not exist meet zeros.
    if (stride > TYPES[format].blocks && left) dot_stride(format, data, left, x, at, tokens, sums);
}

INLINE void sum_rows(Format format, const IntegerMatmul *a, i64 token, i64 tokens, const Row *rows, vec *sums,
                     Dots *out) {
    for (i64 t = 0; t < tokens; t++) sums[t] = splat(0);
    if (is_gguf(format)) add_gguf_rows(format, a, token, tokens, rows, sums);
    else add_split_rows(format, a, token, tokens, rows, sums);
    for (i64 t = 0; t < tokens; t++) sum_quads(sums[t], out[t]);
}

NOINLINE void dot_one_token(const IntegerMatmul *a, i64 token, const Row *rows, Dots *out) {
    vec sums[1];  // in a register
    WITH_INTEGER_FORMAT(a->m.w.format, sum_rows, a, token, 1, rows, sums, out);
}

NOINLINE void dot_tokens(const IntegerMatmul *a, i64 token, i64 tokens, const Row *rows, Dots *out) {
    vec sums[MOST_DOT_TOKENS];
    WITH_INTEGER_FORMAT(a->m.w.format, sum_rows, a, token, tokens, rows, sums, out);
}

static void multiply_by_integer_dots(const IntegerMatmul *a, Part part) {
    Dots dots[MOST_DOT_TOKENS];
    for (Streams s = streams_of(&a->m, part); s.step < s.length; advance(&a->m, part, &s, dots)) {
        if (part.tokens == 1) dot_one_token(a, part.token, s.rows, dots);
        else dot_tokens(a, part.token, part.tokens, s.rows, dots);
    }
}

// From more tokens than this, turning the weights into panels pays.
#define MOST_INTEGER_DOT_TOKENS (LANES == 16 ? 12 : 7)

KERNEL(integer_matmul, IntegerMatmul, if_known(has_integer_codes(a->m.w.format), matmul_tasks(&a->m))) {
    Part part = part_of(&a->m, task);
    if (part.expert_tokens <= MOST_INTEGER_DOT_TOKENS) multiply_by_integer_dots(a, part);
    else multiply_by_integer_panels(a, part, scratch);
}
