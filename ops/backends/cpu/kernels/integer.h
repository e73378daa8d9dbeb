// Matmuls of packed weights with inputs rounded to int8, on the integer dot-product instructions.
#pragma once
#include "formats_gguf.h"
#include "matmul.h"

#define RUN_BLOCKS 16

// Sixteen blocks of one token. x is [inputs / 512, tokens] of these, so that a piece of the weights meets every token
// in one sweep of memory. A token's last run is padded with zeros to a multiple of LANES blocks.
typedef struct {
    // A block's front and back. For 4-bit weights whose scales lie apart, its even and odd inputs, as their nibbles
    // hold them. NVFP4's halves have their own scales, so there each half has its even inputs and then its odd ones.
    int8_t halves[2][RUN_BLOCKS][HALF];
    float scales[RUN_BLOCKS];
    // The sum of a block's codes, or of each half's if the weights have halves. It is multiplied by -code_bias, or by
    // the scale if the weights have mins.
    float offsets[2][RUN_BLOCKS];
} Run;

ARGUMENTS(IntegerMatmul,
    Matmul m;
    const void *runs;  // x, from round_to_int8
);

INLINE const Run *run_of(const IntegerMatmul *a, i64 token, i64 block) {
    return (const Run *)a->runs + (uint64_t)block / RUN_BLOCKS * a->m.tokens + token;
}

// Whether this many of a format's products with x always fit in 16 bits.
INLINE int fit_short(Format format, int products) { return products * TYPES[format].largest * 127 <= INT16_MAX; }

// Each lane gains its four products of biased codes and inputs. Unless codes are bytes, `whole_sum` must follow.
INLINE ivec dot_codes(Format format, ivec sum, uvec codes, uvec inputs) {
    return has_byte_codes(format) ? dot_bytes(sum, codes, inputs) : dot_nibbles(sum, codes, inputs);
}

INLINE ivec whole_sum(Format format, ivec sum) { return has_byte_codes(format) ? sum : widen_sum(sum); }

void multiply_by_integer_panels(const IntegerMatmul *a, Part part, void *scratch);
