// Element-wise functions on vectors. Each activation also gives its derivative.
#pragma once

#include "products.h"

namespace dnc::cpu {

constexpr float kLog2e = 1.44269504f;

// 2^power, within 2e-7 of it, for a power between −126 and 127.
DNC_INLINE Floats two_to(Floats power) {
  const Floats whole = power + kRound, f = power - (whole - kRound);
  const Floats two_to_f =
      1.f + f * (.69314718f +
                 f * (.24022647f +
                      f * (.05550328f + f * (.00961849f + f * (.00133999f + f * .00015346f)))));
  return floats_of(bits_of(two_to_f) + (bits_of(whole) << 23));
}

// x·Φ(x), within 2e-7·|x|: Abramowitz and Stegun's 26.2.17 for the normal tail.
DNC_INLINE Floats gelu(Floats x, Floats& derivative) {
  const Floats size = floats_of(bits_of(x) & 0x7fffffff), power = x * x * (-kLog2e / 2);
  const Floats density = .39894228f * two_to(at_least(power, -100.f));
  const Floats t = 1.f / (1.f + .2316419f * size);
  const Floats tail =
      density * t *
      (.31938153f +
       t * (-.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const Floats below = x < 0 ? tail : 1.f - tail;
  derivative = below + x * density;
  return x * below;
}

// x·σ(a·x + b·x³). GELU's tanh form and CLIP's quick one are of this kind.
DNC_INLINE Floats gated(Floats x, float a, float b, Floats& derivative) {
  const Floats square = x * x, power = x * (-kLog2e * a - kLog2e * b * square);
  const Floats odds = two_to(at_most(at_least(power, -60.f), 60.f)), gate = 1.f / (1.f + odds);
  derivative = gate + x * (gate * gate * odds) * (a + 3 * b * square);
  return x * gate;
}

}  // namespace dnc::cpu
