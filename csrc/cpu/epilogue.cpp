// The epilogue, and its backward pass.
//
// The trace is the centred sum, whose lowest bit says whether ReLU let it through: enough for the
// gradients of the input and of the normalisation. After GELU it is the derivative. It is float32,
// or bfloat16 where the products are narrow. Nothing reads it soon, so it passes the caches by.
#include "epilogue.h"

#include "activations.h"
#include "conv_params.h"
#include "parallel.h"
#include "stages.h"

namespace dnc::cpu::packed {
namespace {

constexpr int kStep = kLanes<float>, kPair = 2 * kStep, kPadding = 32;
constexpr int64_t kCachedBytes = 8 << 20;

// Two vectors of channels, and for each value a mask of whether ReLU let it through.
struct Kept {
  Floats values[2];
  Words open[2];
};

template <int kPerWord>
DNC_INLINE void write_trace(float* to, const Kept& kept) {
  const auto bits = [&](int v) { return bits_of(kept.values[v]); };
  if constexpr (kPerWord == 1) {
    stream(to, floats_of((bits(0) & ~1u) | (kept.open[0] & 1)));
    stream(to + kStep, floats_of((bits(1) & ~1u) | (kept.open[1] & 1)));
  } else if constexpr (kPerWord == 2) {
    const auto half = [&](int v) {
      return ((bits(v) + 0x10000) & 0xfffe0000) | (kept.open[v] & 0x10000);
    };
    stream(to, floats_of(half(0) >> 16 | half(1)));
  }
}

template <int kPerWord>
DNC_INLINE Floats read_trace(const float* from, int v, Words& open) {
  if constexpr (kPerWord == 0) return floats_of(open = Words{});
  constexpr int kLowest = kPerWord == 1 ? 0 : 16;
  Words bits = bits_of(load(from + (kPerWord == 1 ? v * kStep : 0)));
  if constexpr (kPerWord == 2) bits = v ? bits : bits << 16;
  open = (Words)((Vec<int32_t>)(bits << (31 - kLowest)) >> 31);
  return floats_of(bits & ~1u << kLowest);
}

// Calls body.operator()<activation, values in a word of the trace>().
template <class Body>
void with_options(int64_t activation, const Trace& trace, Body body) {
  const auto with_trace = [&]<Activation kActivation>() {
    if (trace.per_word == 0) return body.template operator()<kActivation, 0>();
    if (trace.per_word == 1) return body.template operator()<kActivation, 1>();
    body.template operator()<kActivation, 2>();
  };
  if (activation == kNone) return with_trace.template operator()<kNone>();
  if (activation == kRelu) return with_trace.template operator()<kRelu>();
  require(activation == kGelu, "unknown activation");
  with_trace.template operator()<kGelu>();
}

// The last channels of a pixel, which fill no pair of vectors. Out of line, to keep the code small.
__attribute__((noinline)) Floats load_few(const float* from, int count) {
  return load(from, count);
}
__attribute__((noinline)) void store_few(float* to, Floats v, int count) { store(to, v, count); }

template <bool kWhole>
DNC_INLINE Floats read(const float* from, int count) {
  return kWhole ? load(from) : load_few(from, count);
}

template <bool kWhole>
DNC_INLINE void write(Output output, int64_t at, Floats value, int count) {
  if constexpr (!kWhole) return store_few(output.data + at, value, count);
  output.streams ? stream(output.data + at, value) : store(output.data + at, value);
}

// Calls body.operator()<whole>(first channel) for each pair of vectors of a pixel.
template <class Body>
DNC_INLINE void for_pairs(int channels, Body body) {
  int c = 0;
  _Pragma("GCC unroll 1") for (; c + kPair <= channels; c += kPair)
      body.template operator()<true>(c);
  if (c < channels) body.template operator()<false>(c);
}

template <Activation kActivation, int kPerWord>
void write_places(const Epilogue& e, const Place* places, int total, int64_t first, int count) {
  const float *centre = &e.centre[first], *scale = &e.scale[first], *shift = &e.shift[first];
  const float* const residual = e.residual;
  const Output target = e.target;
  const Trace trace = e.trace;
  const int64_t channels = e.channels;
  for (int i = 0; i < total; ++i) {
    const auto [pixel, from] = places[i];
    const float* const sums = from;
    const int64_t start = pixel * channels + first, traced = pixel * trace.words;
    for_pairs(count, [&]<bool kWhole>(int pair) __attribute__((always_inline)) {
      Kept kept;
      Floats y[2];
      DNC_UNROLL for (int v = 0, c = pair; v < 2; ++v, c += kStep) {
        kept.values[v] = load(sums + c) - load(centre + c), kept.open[v] = Words{};
        y[v] = kActivation == kGelu ? kept.values[v]
                                    : kept.values[v] * load(scale + c) + load(shift + c);
        if (kActivation != kGelu && residual) y[v] += read<kWhole>(residual + start + c, count - c);
        if constexpr (kActivation == kRelu) {
          y[v] = floats_of(bits_of(y[v]) & (kept.open[v] = ~(Words)(y[v] <= 0)));
        }
        if constexpr (kActivation == kGelu) y[v] = gelu(y[v], kept.values[v]);
      }
      DNC_UNROLL for (int v = 0, c = pair; v < 2; ++v, c += kStep) {
        write<kWhole>(target, start + c, y[v], count - c);
      }
      if constexpr (kPerWord > 0) {
        write_trace<kPerWord>(trace.data + traced + uint64_t(first + pair) / kPerWord, kept);
      }
    });
  }
}

// The normalisation's scale for each channel, or 1, with padding.
std::vector<float> scales(const Arguments& args, int64_t channels) {
  const float* weight = args.tensor("norm_weight").as<float>();
  const float *variance = args.tensor("variance").as<float>(), eps = args.real("eps");
  std::vector<float> scale(round_up(channels, kPadding), 1.f);
  for (int64_t c = 0; weight && c < channels; ++c)
    scale[c] = weight[c] / std::sqrt(variance[c] + eps);
  return scale;
}

struct Backward {
  const float *grad_y, *grad_twin, *scale;
  Trace trace;
  Output grad_sum, grad_residual;
  int64_t channels;

  // Adds grad·trace to `products`, and grad to `grads`.
  template <Activation kActivation, int kPerWord>
  static void run(const Backward p, int64_t first, int64_t end, float* products, float* grads) {
    constexpr int kAhead = 1024;  // floats; the hardware's own guess stops at each page
    for (int64_t row = first; row < end; ++row) {
      for_pairs(p.channels, [&]<bool kWhole>(int pair) __attribute__((always_inline)) {
        const float* trace = p.trace.data + row * p.trace.words + (pair >> kPerWord / 2);
        DNC_UNROLL for (int v = 0, c = pair; v < 2; ++v, c += kStep) {
          const int64_t at = row * p.channels + c, count = p.channels - c;
          Words open;
          const Floats kept = read_trace<kPerWord>(trace, v, open);
          Floats grad = read<kWhole>(p.grad_y + at, count);
          __builtin_prefetch(p.grad_y + at + kAhead, 0, 2);
          if constexpr (kPerWord > 0) __builtin_prefetch(trace + v * kStep + kAhead, 0, 2);
          if (p.grad_twin) {
            grad += read<kWhole>(p.grad_twin + at, count);
            __builtin_prefetch(p.grad_twin + at + kAhead, 0, 2);
          }
          if constexpr (kActivation == kRelu) grad = floats_of(bits_of(grad) & open);
          if constexpr (kActivation == kGelu) grad *= kept;
          if (p.grad_residual.data) write<kWhole>(p.grad_residual, at, grad, count);
          write<kWhole>(p.grad_sum, at, grad * load(p.scale + c), count);
          store(products + c, load(products + c) + grad * kept);
          store(grads + c, load(grads + c) + grad);
        }
      });
    }
    finish_streaming();
  }
};

}  // namespace

// grad_channels (3, channels) gets the gradients of the norm's weight and bias, and the
// convolution's bias. Slabs of rows are summed apart, so the bits do not depend on the threads.
void epilogue_backward(const Arguments& args) {
  const Tensor& grad_y = args.tensor("grad_y");
  const int64_t channels = grad_y.size(3), rows = grad_y.size(0) * grad_y.size(1) * grad_y.size(2);
  const std::vector<float> scale = scales(args, channels);
  const Backward p{.grad_y = grad_y.as<float>(),
                   .grad_twin = args.tensor("grad_twin").as<float>(),
                   .scale = scale.data(),
                   .trace = Trace(args, channels),
                   .grad_sum = Output(args.tensor("grad_sum")),
                   .grad_residual = Output(args.tensor("grad_residual")),
                   .channels = channels};
  const int64_t slab = std::max<int64_t>(32, ceil_div(rows, 64)), slabs = ceil_div(rows, slab);
  const int64_t width = scale.size(), step = 2 * width + 32;  // no two slabs share a cache line
  std::vector<float> sums(slabs * step);
  with_options(args.integer("activation"), p.trace, [&]<Activation kActivation, int kPerWord>() {
    parallel_for(slabs, args.threads, [&](int64_t i, int) {
      float* mine = &sums[i * step];
      Backward::run<kActivation, kPerWord>(p, i * slab, std::min(rows, (i + 1) * slab), mine,
                                           mine + width);
    });
  });
  std::vector<double> total(2 * width);
  for (int64_t i = 0; i < slabs; ++i) {
    for (int64_t c = 0; c < 2 * width; ++c) total[c] += sums[i * step + c];
  }
  float* const out = args.tensor("grad_channels").as<float>();
  const float *variance = args.tensor("variance").as<float>(), eps = args.real("eps");
  for (int64_t c = 0; c < channels; ++c) {
    out[c] = variance ? total[c] / std::sqrt(variance[c] + eps) : 0;
    out[channels + c] = total[width + c];
    out[2 * channels + c] = total[width + c] * scale[c];
  }
}

Output::Output(const Tensor& map)
    : data(output<float>(map)),
      streams(data && uintptr_t(data) % 64 == 0 && map.size(3) % kPadding == 0 &&
              4 * map.size(0) * map.size(1) * map.size(2) * map.size(3) > kCachedBytes) {}

Trace::Trace(const Arguments& args, int64_t channels) : data(nullptr), words(0), per_word(0) {
  const Tensor& trace = args.tensor("trace");
  if (!trace.data) return;
  data = reinterpret_cast<float*>(output<int32_t>(trace));
  words = trace.size(3), per_word = round_up(channels, kPadding) / words;
  require(kVectorBytes == 16 || uintptr_t(data) % 64 == 0, "the trace is not aligned to stream");
  require((per_word == 1 || per_word == 2) && words * per_word == round_up(channels, kPadding),
          "the trace has other channels");
}

Epilogue::Epilogue(const Arguments& args, const Tensor& map)
    : channels(map.size(3)),
      target(map),
      residual(args.tensor("residual").as<float>()),
      trace(args, channels),
      centre(round_up(channels, kPadding)),
      scale(scales(args, channels)),
      shift(centre) {
  const float* mean = args.tensor("mean").as<float>();
  const int64_t activation = args.integer("activation");
  require(activation != kGelu || !(mean || residual), "GELU goes with no norm and no residual");
  if (mean) {
    std::copy_n(mean, channels, centre.begin());
    std::copy_n(args.tensor("norm_bias").as<float>(), channels, shift.begin());
  }
  const float* conv_bias = args.tensor("bias").as<float>();
  for (int64_t c = 0; conv_bias && c < channels; ++c) centre[c] -= conv_bias[c];
  with_options(activation, trace, [&]<Activation kActivation, int kPerWord>() {
    write_ = write_places<kActivation, kPerWord>;
  });
}

}  // namespace dnc::cpu::packed
