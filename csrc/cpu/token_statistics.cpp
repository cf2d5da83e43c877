// What a read-out takes of a transformer's layer, in one pass over its tokens.
#include "layer_norm.h"
#include "parallel.h"

namespace dnc::cpu {
namespace {

// tokens (images, count, channels) are standardised. statistics (3, images, channels) get the first
// token, and the mean and the standard deviation of those after the `prefix`.
DNC_KERNEL(token_statistics) {
  const Tensor& tokens = args.tensor("tokens");
  const int64_t images = tokens.size(0), count = tokens.size(1), channels = tokens.size(2);
  const int64_t prefix = args.integer("prefix");
  require(channels % 32 == 0 && prefix < count, "it needs patches, of channels in multiples of 32");
  const float *const all = tokens.as<float>(), eps = args.real("eps");
  float* const statistics = args.tensor("statistics").as<float>();
  parallel_for(images, args.threads, [&](int64_t image, int) {
    const float* const own = all + image * count * channels;
    float* const first = statistics + image * channels;
    float *const sums = first + images * channels, *const squares = sums + images * channels;
    const Standardised leading(own, channels, eps);
    for (int64_t c = 0; c < channels; c += kLanes<float>) {
      store(first + c, leading(c)), store(sums + c, Floats{}), store(squares + c, Floats{});
    }
    for (int64_t t = prefix; t < count; ++t) {
      const Standardised patch(own + t * channels, channels, eps);
      for (int64_t c = 0; c < channels; c += kLanes<float>) {
        const Floats value = patch(c);
        store(sums + c, load(sums + c) + value);
        store(squares + c, load(squares + c) + value * value);
      }
    }
    for (int64_t c = 0; c < channels; ++c) {
      const float mean = sums[c] /= count - prefix;
      squares[c] = std::sqrt(std::max(squares[c] / (count - prefix) - mean * mean, 0.f));
    }
  });
}

}  // namespace
}  // namespace dnc::cpu
