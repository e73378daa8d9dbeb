// Transcendental functions on vectors, good to a few units in the last place. NaN goes through them.
#pragma once
#include "vector.h"

#define ROUNDER 0x1.8p23f  // adding this leaves the nearest integer in a float's low bits
#define EXPONENT_BIAS 127

INLINE vec rounded(vec x) { return (x + ROUNDER) - ROUNDER; }

// e^x = 2^n * e^r, for x held between -87 and 88, where the result is a normal number.
INLINE vec bounded_exponential(vec x) {
    vec bounded = smaller(splat(88), larger(splat(-87), x));
    vec shifted = bounded * 1.44269504f + (ROUNDER + EXPONENT_BIAS);
    vec n = shifted - (ROUNDER + EXPONENT_BIAS);
    vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact when times n
    vec series = (((r * 0.00138144671f + 0.00836878055f) * r + 0.0416683942f) * r + 0.166665201f) * r + 0.499999934f;
    return ((series * r + 1) * r + 1) * (vec)((uvec)shifted << 23);  // a minimax fit to e^r, within 4e-9
}

INLINE vec exponential(vec x) { return choose(x < -87, splat(0), bounded_exponential(x)); }
INLINE vec sigmoid(vec x) { return choose(x < -87, splat(0), 1 / (1 + bounded_exponential(-x))); }

INLINE vec hyperbolic_tangent(vec x) {
    vec s = x * x;  // near 0, the form with exp would cancel
    vec series = -1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835 + s * (-1382.f / 155925))));
    return choose(s < 0.1f, x + x * s * series, 1 - 2 / (1 + bounded_exponential(2 * x)));
}

// The soft cap, where 0 is none, and its derivative given its result.
INLINE vec capped(vec x, float cap) { return cap ? cap * hyperbolic_tangent(x / cap) : x; }
INLINE vec cap_slope(vec result, float cap) { return 1 - (result / cap) * (result / cap); }

// The normal distribution's integral and density. Abramowitz and Stegun's formula 7.1.26, within 1e-7.
INLINE vec normal_integral(vec x, vec *density) {
    vec bell = exponential(-0.5f * x * x);
    vec t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x));
    vec series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    vec tail = 0.5f * (t * series) * bell;
    *density = 0.39894228f * bell;
    return choose(x < 0, tail, 1 - tail);
}
