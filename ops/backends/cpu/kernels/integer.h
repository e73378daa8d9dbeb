// Matmuls of packed weights with inputs rounded to int8, on the integer dot-product instructions.
#pragma once
#include "formats_gguf.h"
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

void multiply_by_integer_panels(const IntegerMatmul *a, Part part, void *scratch);
