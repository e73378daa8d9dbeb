// Transcendental functions on vectors, good to a few units in the last place. NaN goes through them.
#pragma once
#include "vector.h"

#define ROUNDER 0x1.8p23f  // adding this leaves the nearest integer in a float's low bits

INLINE vec rounded(vec x) { return (x + ROUNDER) - ROUNDER; }

// e^x, for x held between -87 and 88, where the result is a normal number.
INLINE vec bounded_exponential(vec x) {
    vec bounded = smaller(splat(88), larger(splat(-87), x));
    vec shifted = bounded * 1.44269504f + (ROUNDER + 127), n = shifted - (ROUNDER + 127);  // 127: the exponent's bias
    vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact when times n
    vec series = (((r * 0.00138144671f + 0.00836878055f) * r + 0.0416683942f) * r + 0.166665201f) * r + 0.499999934f;
    return ((series * r + 1) * r + 1) * (vec)((uvec)shifted << 23);  // a minimax fit to e^r, within 4e-9
}

INLINE vec exponential(vec x) { return choose(x < -87, splat(0), bounded_exponential(x)); }
INLINE vec sigmoid(vec x) { return choose(x < -87, splat(0), 1 / (1 + bounded_exponential(-x))); }

INLINE vec hyperbolic_tangent(vec x) {
    vec s = x * x;  // near 0, the form with exp would cancel
    vec series = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835 + s * (-1382.f / 155925)))));
    return choose(s < 0.1f, series, 1 - 2 / (1 + bounded_exponential(2 * x)));
}

// The normal distribution's integral and density. Abramowitz and Stegun's formula 7.1.26, within 1e-7.
INLINE vec normal_integral(vec x, vec *density) {
    vec bell = exponential(-0.5f * x * x), t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x));
    vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    vec tail = 0.5f * series * bell;
    *density = 0.39894228f * bell;
    return choose(x < 0, tail, 1 - tail);
}
