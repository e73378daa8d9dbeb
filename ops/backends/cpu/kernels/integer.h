// Matmuls of packed weights with inputs rounded to int8, on the integer dot-product instructions.
#pragma once
#include "matmul.h"

#define RUN_BLOCKS 16

// Sixteen blocks of one token. x is [inputs / 512, tokens] of these, so that a piece of the weights meets every token
// in one sweep of memory. A token's last run is padded with zeros to a multiple of LANES blocks.
typedef struct {
    // A block's front and back for int8 weights. For 4-bit ones, its even and odd inputs, as the nibbles hold them.
    int8_t halves[2][RUN_BLOCKS][BLOCK / 2];
    float scales[RUN_BLOCKS];
    float offsets[RUN_BLOCKS];  // the sum of the codes times -code_bias
} Run;

ARGUMENTS(IntegerMatmul,
    Matmul m;
    const void *runs;  // x, from round_to_int8
);

INLINE const Run *run_of(const IntegerMatmul *a, i64 token, i64 block) {
    return (const Run *)a->runs + block / RUN_BLOCKS * a->m.tokens + token;
}

// x86's byte instructions want one side unsigned, so the weights' values are read with this added.
INLINE uint32_t code_bias(Format format) {
    if (format == INT8) return BYTE_BIAS;
    return format == INT4 ? 8 : 12;
}

INLINE uvec in_each_byte(uint32_t value) { return splat_word(value * 0x01010101u); }

// Stored codes, one to a byte, as whole-number values plus code_bias.
INLINE uvec biased(Format format, uvec codes) {
    static const uint8_t mxfp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    if (format == INT8) return codes ^ in_each_byte(BYTE_BIAS);
    return format == INT4 ? codes : look_up(mxfp4, codes);
}

void multiply_by_integer_panels(const IntegerMatmul *a, Part part, void *scratch);
