// The formats that have whole-number codes: value = (code - code_bias) * scale + min.
//
// GGUF's types differ only in where those bits lie. TYPES says so for the codes, and `scales_of` for the scales.
// Widening, the dots and the panels all read through them. Nothing is aligned, and no load leaves its stored block.
#pragma once
#include "formats.h"

#define HALF (BLOCK / 2)         // codes, which fill one piece of a vector
#define STEP_BLOCKS (LANES / 4)  // as many as a vector has pieces

// Some bits of every code. They begin at byte `at`, in runs of `width` bytes. A run holds `width` codes in its bytes'
// lowest bits, the next `width` in the bits above, and so on.
typedef struct {
    int at, bits, width;
} Plane;

typedef struct {
    int blocks, bytes;  // of a stored block, which is one block of 32 or eight
    int bias, largest;  // of a code, once `biased`
    Plane low, high;
    int has_mins;
    int has_halves;  // each half of a block has its own scale and min
} Type;

// x86's byte instructions want one side unsigned, so signed values are read with a bias added.
static const Type TYPES[FORMATS] = {
    [INT8] = {1, 32, BYTE_BIAS, 255},
    [INT4] = {1, 16, 8, 15},
    [MXFP4] = {1, 16, 12, 24},
    [NVFP4] = {1, 16, 12, 24, .has_halves = 1},
    [AFFINE4] = {1, 16, 0, 15, .has_mins = 1},
    [AFFINE8] = {1, 32, 0, 255, .has_mins = 1},
    [Q8_0] = {1, 34, BYTE_BIAS, 255, .low = {2, 8, 32}},
    [Q4_0] = {1, 18, 8, 15, .low = {2, 4, 16}},
    [Q4_1] = {1, 20, 0, 15, .low = {4, 4, 16}, .has_mins = 1},
    [Q5_0] = {1, 22, 16, 31, .low = {6, 4, 16}, .high = {2, 1, 1}},
    [Q5_1] = {1, 24, 0, 31, .low = {8, 4, 16}, .high = {4, 1, 1}, .has_mins = 1},
    [IQ4_NL] = {1, 18, BYTE_BIAS, 255, .low = {2, 4, 16}},
    [MXFP4_GGUF] = {1, 17, 12, 24, .low = {1, 4, 16}},
    [Q2_K] = {8, 84, 0, 3, .low = {16, 2, 32}, .has_mins = 1, .has_halves = 1},
    [Q3_K] = {8, 110, 4, 7, .low = {32, 2, 32}, .high = {0, 1, 32}, .has_halves = 1},
    [Q4_K] = {8, 144, 0, 15, .low = {16, 4, 32}, .has_mins = 1},
    [Q5_K] = {8, 176, 0, 31, .low = {48, 4, 32}, .high = {16, 1, 32}, .has_mins = 1},
    [Q6_K] = {8, 210, 32, 63, .low = {0, 4, 64}, .high = {128, 2, 32}, .has_halves = 1},
    [IQ4_XS] = {8, 136, BYTE_BIAS, 255, .low = {8, 4, 16}},
    // Of the formats that are only widened, the sizes alone.
    [FP8] = {1, 32}, [NF4] = {1, 16}, [IQ1_S] = {8, 50}, [IQ1_M] = {8, 56}, [IQ2_XXS] = {8, 66}, [IQ2_XS] = {8, 74},
    [IQ2_S] = {8, 82}, [IQ3_XXS] = {8, 98}, [IQ3_S] = {8, 110},
};

INLINE uint32_t code_bias(Format format) { return TYPES[format].bias; }
INLINE int parts_of(Format format) { return TYPES[format].has_halves ? 2 : 1; }  // of a block, each with a scale
INLINE int has_byte_codes(Format format) { return TYPES[format].largest > 127; }

// How far into a row of any format the stored block lies that holds this block of 32.
INLINE i64 stored_bytes(Format format, uint64_t block) {
    if (is_dense(format)) return block * block_bytes(format);
    return (TYPES[format].blocks == 1 ? block : block / 8) * TYPES[format].bytes;
}

INLINE uvec in_each_byte(uint32_t value) { return splat_word(value * 0x01010101u); }

// Stored codes, one to a byte, as whole-number values plus code_bias.
INLINE uvec biased(Format format, uvec codes) {
    static const uint8_t mxfp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    static const int8_t iq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    if (format == MXFP4 || format == MXFP4_GGUF || format == NVFP4) return look_up(mxfp4, codes);
    if (format == AFFINE8) return codes ^ in_each_byte(128 - BYTE_BIAS);  // `grouped_scales` makes up for it
    if (format == IQ4_NL || format == IQ4_XS) codes = look_up(iq4, codes);
    return has_byte_codes(format) ? codes ^ in_each_byte(BYTE_BIAS) : codes;
}

// Codes

INLINE uvec piece_numbers(void) { return (uvec)lane_numbers() / 4; }

// Piece i is the 16 bytes at p[i].
INLINE vec load_pieces(const char *const *p) {
    vec v = in_each_piece(p[0]);
    UNROLLED for (int i = 1; i < STEP_BLOCKS; i++) v = with_piece(v, 1 << i, p[i]);
    return v;
}

// 16 bytes of each of a step's blocks that are stored alone. If only `count` exist, the last is read for the rest.
INLINE vec load_alone(Type type, const char *data, i64 count) {
    const char *each[STEP_BLOCKS];
    UNROLLED for (int i = 0; i < STEP_BLOCKS; i++) each[i] = data + min(i, count - 1) * type.bytes;
    return load_pieces(each);
}

INLINE i64 byte_of(Plane plane, uint64_t code) {
    return code / (plane.width * 8 / plane.bits) * plane.width + code % plane.width;
}

// The bytes that hold 16 codes from `code` on, and the same of the step's other blocks.
INLINE uvec load_plane(Type type, Plane plane, const char *data, i64 code, i64 count) {
    data += plane.at + byte_of(plane, code);
    if (type.blocks == 1) return (uvec)load_alone(type, data, count);
    vec v = in_each_piece(data);
    UNROLLED for (int i = 1; i < STEP_BLOCKS; i++) {
        int sharing = 0;  // the blocks that lie in other bits of the same bytes need no load of their own
        UNROLLED for (int j = 0; j < STEP_BLOCKS; j++)
            sharing |= (byte_of(plane, j * BLOCK) == byte_of(plane, i * BLOCK)) << j;
        if (sharing % (1 << i) == 0) v = with_piece(v, sharing, data + byte_of(plane, i * BLOCK));
    }
    return (uvec)v;
}

// A plane's bits of those codes, one to a byte, moved to bit `place`.
INLINE uvec load_bits(Type type, Plane plane, const char *data, i64 code, i64 count, int place) {
    if (plane.width == 1) {  // four bytes near the block's start hold a bit of each code, in order
        const uvec start = (uvec)load_alone(type, data, count);
        const uvec places = ((uvec)lane_numbers() % 4 / 2 + (uint32_t)(plane.at + code / 8)) * 0x01010101;
        const bvec own_bit = (bvec)(0x08040201 << (uvec)lane_numbers() % 2 * 4);
        return (uvec)(((bvec)shuffle_pieces(start, places) & own_bit) != 0) & in_each_byte(1 << place);
    }
    const uvec bytes = load_plane(type, plane, data, code, count);
    if (plane.bits == 8) return bytes;
    const uvec codes = (uint32_t)code + piece_numbers() * (type.blocks == 1 ? 0u : BLOCK);
    const uvec from = codes / (uint32_t)plane.width * (uint32_t)plane.bits % 8;
    return (place ? move_bits(bytes, from, place) : bytes >> from) & in_each_byte(((1 << plane.bits) - 1) << place);
}

// The biased codes of STEP_BLOCKS blocks: their front halves and their back ones. `data` is a stored block, and `block`
// the first of them within it.
INLINE void load_codes(Format format, const char *data, i64 block, i64 count, uvec *halves) {
    const Type type = TYPES[format];
    UNROLLED for (int half = 0; half < 2; half++) {
        const i64 code = block * BLOCK + half * HALF;
        uvec codes = load_bits(type, type.low, data, code, count, 0);
        if (type.high.bits) codes |= load_bits(type, type.high, data, code, count, type.low.bits);
        halves[half] = biased(format, codes);
    }
}

// Scales. Each lane has a stored block of its own, and a block of 32 within that.

typedef struct {
    uvec words[4];  // that hold the small scales
    vec d, m;       // what scales and mins are multiples of
} Header;

typedef struct {
    vec scales[2], mins[2];  // of the front half and the back one
} Scales;

INLINE i64 header_at(Format format) { return format == Q6_K ? 192 : format == Q3_K ? 92 : 0; }

// From the four words at `header_at`. Types with halves end with their factors, and need their last four words too.
INLINE Header header_of(Format format, const uvec *words, const uvec *last) {
    const Type type = TYPES[format];
    const uvec factors = !type.has_halves ? words[0] : type.has_mins ? last[3] : last[3] >> 16;
    return (Header){
        .words = {words[0], words[1], words[2], words[3]},
        .d = format == MXFP4_GGUF ? mxfp4_scales(factors & 255) / 2 : widen_f16(factors),
        .m = widen_f16(factors >> 16),
    };
}

// Byte `first + offsets` of a header's words. Those of a step lie in two words at most.
INLINE uvec header_byte(const uvec *words, uint64_t first, uvec offsets, const int may_cross) {
    uvec word = words[first / 4];
    if (may_cross) word = (uvec)choose(offsets < 4, (vec)word, (vec)words[first / 4 + 1]);
    return word >> ((uint32_t)first + offsets) % 4 * 8;  // with other bytes above it
}

// Each lane's block is `block + steps`. If steps differ, they are below STEP_BLOCKS and `block` is a multiple of it.
INLINE Scales scales_of(Format format, const Header *header, uint64_t block, uvec steps, const int steps_differ) {
    const uvec *words = header->words;
    const int may_cross = steps_differ && STEP_BLOCKS > 2;
    Scales s;
    UNROLLED for (uint32_t half = 0; half < 2; half++) {
        const uvec halves = 2 * steps + half;
        ivec scale = {0}, min = {0};
        if (format == Q4_K || format == Q5_K) {  // six bits each: the last four have their top two in the first four
            const uvec scales = block < 4 ? words[1] : low_nibbles(words[3]) | (words[1] >> 2 & 0x30303030);
            const uvec mins = block < 4 ? words[2] : high_nibbles(words[3]) | (words[2] >> 2 & 0x30303030);
            scale = (ivec)(header_byte(&scales, block % 4, steps, 0) & 63);
            min = (ivec)(header_byte(&mins, block % 4, steps, 0) & 63);
        } else if (format == Q6_K) {
            scale = (ivec)(header_byte(words, 2 * block, halves, may_cross) << 24) >> 24;
        } else if (format == Q2_K) {
            scale = (ivec)(header_byte(words, 2 * block, halves, may_cross) & 15);
            min = (ivec)(header_byte(words, 2 * block, halves, may_cross) >> 4 & 15);
        } else if (format == Q3_K) {
            const uvec part = 2 * (uint32_t)block + halves;
            const uvec low = header_byte(words + 1, 2 * block % 8, halves, may_cross) >> part / 8 * 4 & 15;
            const uvec high = words[3] >> (part % 4 * 8 + part / 4 * 2) & 3;
            scale = (ivec)(low | high << 4) - 32;
        } else if (format == IQ4_XS) {
            const uvec part = (uint32_t)block + steps;
            scale = (ivec)((words[1] >> 4 * part & 15) | (words[0] >> (16 + 2 * part) & 3) << 4) - 32;
        }
        const int is_alone = TYPES[format].blocks == 1;
        s.scales[half] = is_alone ? header->d : header->d * to_float(scale);
        s.mins[half] = is_alone ? header->m : -header->m * to_float(min);
    }
    return s;
}

// A step of four rows, where lane 4b + r has block b of row r. Each of `rows` points to a stored block.

INLINE void step_words(Type type, const char *const *rows, i64 at, i64 count, uvec *words) {
    UNROLLED for (int r = 0; r < 4; r++)
        words[r] = (uvec)(type.blocks == 1 ? load_alone(type, rows[r] + at, count) : in_each_piece(rows[r] + at));
    transpose_pieces((vec *)words);
}

INLINE Header step_header(Format format, const char *const *rows, i64 count) {
    const Type type = TYPES[format];
    uvec words[4], last[4];
    step_words(type, rows, header_at(format), count, words);
    if (type.has_halves) step_words(type, rows, type.bytes - 16, count, last);
    return header_of(format, words, last);
}

INLINE Scales step_scales(Format format, const Header *header, i64 block) {
    return scales_of(format, header, block, piece_numbers(), 1);
}

// Up to eight bytes, then zeros, in each pair of lanes.
INLINE vec load_splat_pair(const char *from, i64 bytes) {
    typedef uint64_t pairs __attribute__((vector_size(BYTES)));
    uint64_t pair = 0;
    memcpy(&pair, from, bytes);
    return (vec)(pair + (pairs){0});
}

// The same step of NVFP4 or an affine format, of which `count` blocks exist.
INLINE Scales grouped_scales(Format format, const Row *rows, i64 block, i64 count) {
    const i64 shift = rows[0].group_shift;
    const i64 bytes = format == NVFP4 ? count * scale_bytes(format) : scale_bytes(format);
    vec words[4];
    UNROLLED for (int r = 0; r < 4; r++)
        words[r] = load_splat_pair(rows[r].scales + scales_at(format, shift, block), bytes);
    if (is_affine(format) && (i64)(STEP_BLOCKS - 1) >> shift) {  // the step has several groups
        UNROLLED for (uint32_t b = 1; b < STEP_BLOCKS; b++) {
            const i64 at = scales_at(format, shift, block + min(b, count - 1));
            UNROLLED for (int r = 0; r < 4; r++)
                words[r] = choose(piece_numbers() == b, load_splat_pair(rows[r].scales + at, bytes), words[r]);
        }
    }
    transpose_pieces(words);
    if (is_affine(format)) {
        const vec mins = format == AFFINE8 && !BYTE_BIAS ? madd(words[0], splat(128), words[1]) : words[1];
        return (Scales){.scales = {words[0]}, .mins = {mins}};
    }
    vec factors[4];
    UNROLLED for (int r = 0; r < 4; r++) factors[r] = load_splat(rows[r].scales);
    transpose_pieces(factors);
    const uvec both = (uvec)choose(piece_numbers() < 2, words[0], words[1]) >> piece_numbers() % 2 * 16;
    return (Scales){.scales = {nvfp4_scales(both, factors[0]), nvfp4_scales(both >> 8, factors[0])}};
}
