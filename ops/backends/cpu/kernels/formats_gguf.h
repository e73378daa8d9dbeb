// Every packed format as whole-number codes and their scales: value = (code - code_bias) * scale + min.
//
// GGUF's types differ only in where those bits lie. TYPES says so for the codes, and `scales_of` for the scales, and
// widening, the dots and the panels all read through them. Nothing is aligned, and no load leaves its stored block.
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
    if (format == MXFP4 || format == MXFP4_GGUF) return look_up(mxfp4, codes);
    if (format == IQ4_NL || format == IQ4_XS) codes = look_up((const uint8_t *)iq4, codes);
    return has_byte_codes(format) ? codes ^ in_each_byte(BYTE_BIAS) : codes;
}

// Codes

INLINE uvec piece_numbers(void) { return (uvec)lane_numbers() / 4; }

// Piece i is the 16 bytes at p[i].
INLINE vec load_pieces(const char *const *p) {
    vec v = with_piece(splat(0), (1 << STEP_BLOCKS) - 1, p[0]);
    UNROLLED for (int i = 1; i < STEP_BLOCKS; i++) v = with_piece(v, 1 << i, p[i]);
    return v;
}

INLINE i64 byte_of(Plane plane, uint64_t code) {
    return code / (plane.width * 8 / plane.bits) * plane.width + code % plane.width;
}

// The bytes that hold 16 codes from `code` on, and the same of the step's other blocks. Only `count` blocks exist if
// each is stored alone, and the last is then read again for the rest.
INLINE uvec load_plane(Type type, Plane plane, const char *data, i64 code, i64 count) {
    data += plane.at + byte_of(plane, code);
    if (type.blocks == 1) {
        const char *each[STEP_BLOCKS];
        UNROLLED for (int i = 0; i < STEP_BLOCKS; i++) each[i] = data + min(i, count - 1) * type.bytes;
        return (uvec)load_pieces(each);
    }
    vec v = with_piece(splat(0), (1 << STEP_BLOCKS) - 1, data);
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
    const uvec mask = in_each_byte(((1 << plane.bits) - 1) << place);
    if (plane.width == 1) {  // one word holds a bit of each code, in order: a product spreads four of them over a lane
        vec words = load_splat(data + plane.at);
        UNROLLED for (int i = 1; i < STEP_BLOCKS; i++)
            words = choose(piece_numbers() == (uint32_t)i, load_splat(data + min(i, count - 1) * type.bytes + plane.at), words);
        const uvec four = (uvec)words >> ((uint32_t)code + (uvec)lane_numbers() % 4 * 4) & 15;
        return four * (0x00204081u << place) & mask;
    }
    const uvec bytes = load_plane(type, plane, data, code, count);
    const uvec codes = (uint32_t)code + piece_numbers() * (type.blocks == 1 ? 0u : BLOCK);
    const uvec shifts = codes / (uint32_t)plane.width * (uint32_t)plane.bits % 8;
    return (place ? move_bits(bytes, shifts, place) : bytes >> shifts) & mask;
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

// words[k] is word k of the 16 bytes at `at` in each lane's stored block. Lane 4i + j has data[j][i].
INLINE void load_words(const char *data[4][STEP_BLOCKS], const int pieces_differ, i64 at, uvec *words) {
    vec square[4];
    UNROLLED for (int j = 0; j < 4; j++) {
        const char *each[STEP_BLOCKS];
        UNROLLED for (int i = 0; i < STEP_BLOCKS; i++) each[i] = data[j][i] + at;
        square[j] = pieces_differ ? load_pieces(each) : with_piece(splat(0), (1 << STEP_BLOCKS) - 1, each[0]);
    }
    transpose_pieces(square);
    UNROLLED for (int k = 0; k < 4; k++) words[k] = (uvec)square[k];
}

INLINE Header load_header(Format format, const char *data[4][STEP_BLOCKS], const int pieces_differ) {
    const Type type = TYPES[format];
    Header header;
    load_words(data, pieces_differ, format == Q6_K ? 192 : format == Q3_K ? 92 : 0, header.words);
    uvec factors = header.words[0];
    if (type.has_halves) {  // these end with their factors
        uvec last[4];
        load_words(data, pieces_differ, type.bytes - 16, last);
        factors = type.has_mins ? last[3] : last[3] >> 16;
    }
    header.d = format == MXFP4_GGUF ? mxfp4_scales(factors & 255) / 2 : widen_f16(factors);
    header.m = widen_f16(factors >> 16);
    return header;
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

// For a step of four rows, where lane 4b + r has block b of row r. Each of `rows` is a stored block.
INLINE Header step_header(Format format, const char *const *rows, i64 count) {
    const Type type = TYPES[format];
    const char *data[4][STEP_BLOCKS];
    UNROLLED for (int r = 0; r < 4; r++)
        UNROLLED for (int b = 0; b < STEP_BLOCKS; b++)
            data[r][b] = rows[r] + (type.blocks == 1 ? min(b, count - 1) * type.bytes : 0);
    return load_header(format, data, type.blocks == 1);
}

INLINE Scales step_scales(Format format, const Header *header, i64 block) {
    return scales_of(format, header, block, piece_numbers(), 1);
}
