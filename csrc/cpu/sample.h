// Draws by importance the images or the tokens that a gradient is estimated from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace dnc::cpu {

struct Choice {
  int64_t index = 0;
  float factor = 0;  // one over its chance; 0 marks a place that was left empty
};

// `count` different indices, each with a chance in proportion to its weight.
std::vector<Choice> choose(std::vector<double> weights, size_t count);

}  // namespace dnc::cpu
