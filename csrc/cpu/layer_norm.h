// LayerNorm on one token. Its channels are a multiple of 32.
#pragma once

#include <cmath>

#include "products.h"

namespace dnc::cpu {

// Σ term(first channel of a vector), in two chains that do not wait for each other.
template <class Term>
DNC_INLINE float sum_over(int64_t channels, Term term) {
  constexpr int kStep = kLanes<float>;
  Floats even = {}, odd = {};
  for (int64_t c = 0; c < channels; c += 2 * kStep) even += term(c), odd += term(c + kStep);
  return sum_lanes<float>(even + odd);
}

// A token with zero mean and unit variance, a vector at a time.
class Standardised {
 public:
  DNC_INLINE Standardised(const float* token, int64_t channels, float eps) : token_(token) {
    mean_ = sum_over(channels, [&](int64_t c) { return load(token + c); }) / channels;
    const float squares = sum_over(channels, [&](int64_t c) {
      const Floats centred = load(token + c) - mean_;
      return centred * centred;
    });
    factor = 1 / std::sqrt(squares / channels + eps);
  }
  DNC_INLINE Floats operator()(int64_t c) const { return (load(token_ + c) - mean_) * factor; }

  float factor;

 private:
  const float* token_;
  float mean_;
};

}  // namespace dnc::cpu
