// What follows a packed convolution while its sums are in the cache: bias, frozen normalisation,
// residual and activation. It can leave one trace per value, which is all that backward needs.
#pragma once

#include <vector>

#include "products.h"

namespace dnc::cpu::packed {

enum Activation { kNone, kRelu, kGelu };  // as in ops/packed/

// A pixel of the target, and where its sums lie.
struct Place {
  int64_t pixel;
  const float* sums;
};

class Epilogue {
 public:
  Epilogue(const Arguments& args, float* target, int64_t channels);

  // Writes `count` channels from `first` on, at each place.
  void write(const Place* places, int total, int64_t first, int count) const {
    write_(*this, places, total, first, count);
  }

  float* target;
  const float* residual;
  void* trace;
  int64_t channels;
  std::vector<float> centre, scale, shift;  // y = (sum − centre)·scale + shift

 private:
  void (*write_)(const Epilogue&, const Place*, int, int64_t, int);
};

}  // namespace dnc::cpu::packed
