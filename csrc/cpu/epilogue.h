// What follows a packed convolution while its sums are in the cache: bias, frozen normalisation,
// residual and activation. It can leave one trace per value, which is all that backward needs.
#pragma once

#include <vector>

#include "products.h"

namespace dnc::cpu::packed {

enum Activation { kNone, kRelu, kGelu };  // as in ops/packed/operators.py

// A pixel of the target, and where its sums lie.
struct Place {
  int64_t pixel;
  const float* sums;
};

// An output map. One that is too large to stay in the caches is written past them.
struct Output {
  float* data;
  bool streams;

  explicit Output(const Tensor& map);
};

// (batch, height, width, words): a pixel's channels, padded to 32, in one word each or in half.
struct Trace {
  float* data;
  int64_t words;
  int per_word;  // 0 if there is no trace

  Trace(const Arguments& args, int64_t channels);
};

class Epilogue {
 public:
  Epilogue(const Arguments& args, const Tensor& target);

  // Writes `count` channels from `first` on, at each place.
  void write(const Place* places, int total, int64_t first, int count) const {
    write_(*this, places, total, first, count);
  }

  // Tells `lookahead` the memory that writing these channels of a pixel will wait for.
  template <class Lookahead>
  DNC_INLINE void announce(int64_t pixel, int64_t first, int count, Lookahead& lookahead) const {
    const int64_t at = pixel * channels + first;
    if (residual) lookahead.add(residual + at, count * sizeof(float));
    if (!target.streams) lookahead.add(target.data + at, count * sizeof(float));
  }

  int64_t channels;
  Output target;
  const float* residual;
  Trace trace;
  std::vector<float> centre, scale, shift;  // y = (sum − centre)·scale + shift

 private:
  void (*write_)(const Epilogue&, const Place*, int, int64_t, int);
};

}  // namespace dnc::cpu::packed
