// Shrinks a batch to a few images whose filter gradient estimates the whole batch's.
//
// Σ dYᵢ ⊗ Xᵢ = (Σ dYᵢ) ⊗ X̄ + Σ dYᵢ ⊗ (Xᵢ − X̄). The first term is exact, as one image. Of the
// second, image i is taken with a chance in proportion to |dYᵢ|·|Xᵢ − X̄|, and divided by it.
#include "sample.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "arguments.h"
#include "parallel.h"
#include "simd.h"
#include "stages.h"

namespace dnc::cpu {
namespace {

constexpr int64_t kChunk = 1024;  // of each image's values, in a task

// (images, values), and (taken + 1, values) for the sample, whose last image gets the total.
struct Batch {
  const float* data;
  float *sample, *total;
  int64_t images, values;

  Batch(const Tensor& all, const Tensor& few)
      : data(all.as<float>()),
        sample(few.as<float>()),
        images(all.size(0)),
        values(all.size(1) * all.size(2) * all.size(3)) {
    total = sample + (few.size(0) - 1) * values;
  }

  // Writes the sum of the images, or their mean if `centred`. Returns their lengths, about it.
  std::vector<double> measure(bool centred, int threads) const {
    const int64_t chunks = ceil_div(values, kChunk);
    std::vector<float> squares(chunks * images);
    parallel_for(chunks, threads, [&](int64_t chunk, int) {
      const int count = std::min(kChunk, values - chunk * kChunk);
      const float* const first = data + chunk * kChunk;
      alignas(64) float sum[kChunk] = {};
      for (const float* from = first; from < first + images * values; from += values) {
        for_vectors<float>(
            count, DNC_VECTOR_BODY(c, n) {
              __builtin_prefetch(from + values + c, 0, 2);
              store(sum + c, load(sum + c) + load(from + c, n));
            });
      }
      for (int c = 0; c < count; ++c) {
        total[chunk * kChunk + c] = centred ? sum[c] / images : sum[c];
        sum[c] = centred ? sum[c] / images : 0;
      }
      for (int64_t i = 0; i < images; ++i) {
        Vec<float> found = {};
        for_vectors<float>(
            count, DNC_VECTOR_BODY(c, n) {
              const Vec<float> offset = load(first + i * values + c, n) - load(sum + c);
              found += offset * offset;
            });
        squares[chunk * images + i] = sum_lanes<float>(found);
      }
    });
    std::vector<double> lengths(images);
    for (size_t at = 0; at < squares.size(); ++at) lengths[at % images] += squares[at];
    for (double& length : lengths) length = std::sqrt(length);
    return lengths;
  }
};

DNC_KERNEL(sample_images) { sample_images(args); }

}  // namespace

void sample_images(const Arguments& args) {
  const Batch x(args.tensor("x"), args.tensor("x_sample"));
  const Batch grad(args.tensor("grad"), args.tensor("grad_sample"));
  std::vector<double> weights = x.measure(true, args.threads);
  const std::vector<double> lengths = grad.measure(false, args.threads);
  for (int64_t i = 0; i < x.images; ++i) weights[i] *= lengths.at(i);
  const std::vector<Choice> taken = choose(weights, args.tensor("x_sample").size(0) - 1);
  parallel_for(taken.size(), args.threads, [&](int64_t place, int) {
    const Choice choice = taken[place];
    const float *from = x.data + choice.index * x.values, *mean = x.total;
    std::transform(from, from + x.values, mean, x.sample + place * x.values, std::minus{});
    from = grad.data + choice.index * grad.values;
    std::transform(from, from + grad.values, grad.sample + place * grad.values,
                   [=](float value) { return value * choice.factor; });
  });
}

// Systematic sampling. Those that weigh more than a place's share are sure to be taken.
std::vector<Choice> choose(std::vector<double> weights, size_t count) {
  std::vector<Choice> taken;
  double share = 0;
  for (size_t before = count; taken.size() < count && taken.size() != before;) {
    before = taken.size();
    share = std::accumulate(weights.begin(), weights.end(), 0.) / (count - before);
    for (int64_t i = 0; share > 0 && i < std::ssize(weights) && taken.size() < count; ++i) {
      if (weights[i] >= share) taken.push_back({i, 1}), weights[i] = 0;
    }
  }
  double due = share / 2;  // the batch's order is random, so this need not be
  for (int64_t i = 0; i < std::ssize(weights) && taken.size() < count; ++i) {
    if ((due -= weights[i]) < 0) taken.push_back({i, float(share / weights[i])}), due += share;
  }
  taken.resize(count);
  return taken;
}

}  // namespace dnc::cpu
