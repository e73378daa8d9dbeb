// GGUF's IQ1 to IQ3 types. A stored block has 256 weights. Each eight of them are an entry of a codebook, or two
// entries of four, with signs of their own. ops/quant/tables.py makes the codebook, which comes as a row's `scales`.
#include "formats_gguf.h"

#define EACH_BYTE 0x0101010101010101u

INLINE uint64_t read_at(const void *data, i64 at, const int bytes) {
    uint64_t value = 0;
    memcpy(&value, (const char *)data + at, bytes);
    return value;
}

// Number `index` of those of so many bits that begin at `data`.
INLINE uint32_t field(const uint8_t *data, uint32_t index, const uint32_t bits) {
    return data[index * bits / 8] >> index * bits % 8 & ((1 << bits) - 1);
}

// Eight positive bytes, each negated if its bit is set.
INLINE uint64_t with_signs(uint64_t bytes, uint32_t signs) {
    const uint64_t negative = ((signs * EACH_BYTE & 0x8040201008040201u) + 127 * EACH_BYTE) >> 7 & EACH_BYTE;
    return (bytes ^ negative * 255) + negative;
}

// The eighth sign makes the number of minus signs even.
INLINE uint32_t seven_signs(uint32_t bits) { return (bits & 127) | __builtin_parity(bits & 127) << 7; }

INLINE uint64_t entry(const char *codebook, uint32_t index) { return read_at(codebook, 8 * index, 8); }

INLINE uint64_t two_entries(const char *codebook, uint32_t first, uint32_t second) {
    return read_at(codebook, 4 * first, 4) | read_at(codebook, 4 * second, 4) << 32;
}

// The codes of weights 8 * part onwards in block b of 32.
INLINE uint64_t eight_codes(Format format, const uint8_t *data, const char *codebook, uint32_t b, const uint32_t part) {
    const uint32_t j = 4 * b + part;
    if (format == IQ1_S) {
        const uint32_t word = read_at(data, 34 + 2 * b, 2);
        return entry(codebook, data[2 + j] | (word >> 3 * part & 7) << 8 | word >> 15 << 11);
    }
    if (format == IQ1_M) return entry(codebook, data[j] | field(data + 32, j, 4) << 8);
    if (format == IQ2_XXS) {
        const uint32_t signs = seven_signs(read_at(data, 6 + 8 * b, 4) >> 7 * part);
        return with_signs(entry(codebook, data[2 + 8 * b + part]), signs);
    }
    if (format == IQ2_XS) {
        const uint32_t word = read_at(data, 2 + 2 * j, 2);
        return with_signs(entry(codebook, word & 511), seven_signs(word >> 9));
    }
    if (format == IQ2_S) return with_signs(entry(codebook, data[2 + j] | field(data + 66, j, 2) << 8), data[34 + j]);
    if (format == IQ3_XXS) {
        const uint32_t signs = seven_signs(read_at(data, 66 + 4 * b, 4) >> 7 * part);
        return with_signs(two_entries(codebook, data[2 + 2 * j], data[3 + 2 * j]), signs);
    }
    const uint32_t high = field(data + 66, j, 2);
    const uint64_t both = two_entries(codebook, data[2 + 2 * j] | high % 2 << 8, data[3 + 2 * j] | high / 2 << 8);
    return with_signs(both, data[74 + j]);
}

// The scale of half h of the sixteen is an odd multiple of the stored block's unit: twice this, and one.
INLINE uint32_t small_scale(Format format, const uint8_t *data, uint32_t h) {
    if (format == IQ1_S) return data[35 + h / 2 * 2] >> 4 & 7;
    if (format == IQ1_M) return read_at(data, 48 + h / 4 * 2, 2) >> h % 4 * 3 & 7;
    if (format == IQ2_XXS) return data[9 + h / 2 * 8] >> 4;
    if (format == IQ3_XXS) return data[69 + h / 2 * 4] >> 4;
    if (format == IQ3_S) return field(data + 106, h / 2, 4);
    return field(data + (format == IQ2_XS ? 66 : 74), h, 4);
}

INLINE float unit_of(Format format, const uint8_t *data) {
    uint16_t bits = read_at(data, 0, 2);
    if (format == IQ1_M) bits = data[49] >> 4 | (data[51] & 240) | data[53] >> 4 << 8 | data[55] >> 4 << 12;
    return from_f16(bits) * (format == IQ3_S ? 1 : format == IQ3_XXS ? 0.25f : 0.125f);
}

INLINE void widen_entries(Format format, Row row, i64 first, i64 blocks, float *out) {
    NOT_UNROLLED for (uint64_t block = first; block < (uint64_t)(first + blocks); block++, out += BLOCK) {
        const uint8_t *data = (const uint8_t *)row.data + stored_bytes(format, block);
        const float unit = unit_of(format, data);
        uint64_t codes[4];
        UNROLLED for (int part = 0; part < 4; part++)
            codes[part] = eight_codes(format, data, row.scales, block % 8, part);
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
            const float scale = unit * (2 * small_scale(format, data, block % 8 * 2 + i / HALF) + 1);
            store(out + i, load_i8((const char *)codes + i) * scale);
        }
    }
}

void widen_from_codebook(Format format, Row row, i64 first, i64 blocks, float *out) {
    WITH_FORMAT(EACH_CODEBOOK, format, widen_entries, row, first, blocks, out);
}
