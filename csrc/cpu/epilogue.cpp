// The epilogue, and its backward pass.
//
// The trace is the centred sum, whose lowest bit says whether ReLU let it through: enough for the
// gradients of the input and of the normalisation. After GELU it is the derivative. It is float32,
// or bfloat16 where the products are narrow.
#include "epilogue.h"

#include "conv_params.h"
#include "parallel.h"

namespace dnc::cpu::packed {
namespace {

constexpr int kStep = kLanes<float>;
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

struct NoTrace {
  static DNC_INLINE void write(void*, int64_t, Floats, Words, int) {}
  static DNC_INLINE Floats read(const void*, int64_t, Words& open, int) {
    return floats_of(open = Words{});
  }
};

struct WideTrace {
  static DNC_INLINE void write(void* trace, int64_t at, Floats value, Words open, int count) {
    store(static_cast<float*>(trace) + at, floats_of((bits_of(value) & ~1u) | (open & 1)), count);
  }
  static DNC_INLINE Floats read(const void* trace, int64_t at, Words& open, int count) {
    const Words bits = bits_of(load(static_cast<const float*>(trace) + at, count));
    open = bits & 1;
    return floats_of(bits ^ open);
  }
};

struct NarrowTrace {
  static DNC_INLINE void write(void* trace, int64_t at, Floats value, Words open, int count) {
    const Words bits = ((bits_of(value) + 0x10000) >> 16 & 0xfffe) | (open & 1);
    const Halves halves = __builtin_convertvector(bits, Halves);
    std::memcpy(static_cast<uint16_t*>(trace) + at, &halves, 2 * count);
  }
  static DNC_INLINE Floats read(const void* trace, int64_t at, Words& open, int count) {
    Halves halves = {};
    std::memcpy(&halves, static_cast<const uint16_t*>(trace) + at, 2 * count);
    const Words bits = __builtin_convertvector(halves, Words);
    open = bits & 1;
    return floats_of((bits ^ open) << 16);
  }
};

// Calls body.operator()<activation, Trace>().
template <class Body>
void with_options(int64_t activation, const Tensor& trace, Body body) {
  const auto with_trace = [&]<Activation kActivation>() {
    if (!trace.data) return body.template operator()<kActivation, NoTrace>();
    if (trace.dtype == DType::kFloat32) return body.template operator()<kActivation, WideTrace>();
    require(trace.dtype == DType::kBFloat16, "a trace is float32 or bfloat16");
    body.template operator()<kActivation, NarrowTrace>();
  };
  if (activation == kNone) return with_trace.template operator()<kNone>();
  if (activation == kRelu) return with_trace.template operator()<kRelu>();
  require(activation == kGelu, "unknown activation");
  with_trace.template operator()<kGelu>();
}

// x·Φ(x) and its derivative, within 2e-7·|x|: Abramowitz and Stegun's 26.2.17 for the normal tail.
DNC_INLINE Floats gelu(Floats x, Floats& derivative) {
  constexpr float kRound = 3 << 22;
  const Floats size = floats_of(bits_of(x) & 0x7fffffff), power = x * x * -0.72134752f;
  const Floats bounded = power > -100.f ? power : broadcast(-100.f);
  const Floats whole = bounded + kRound, f = bounded - (whole - kRound);
  const Floats two_to_f =
      1.f + f * (.69314718f +
                 f * (.24022647f +
                      f * (.05550328f + f * (.00961849f + f * (.00133999f + f * .00015346f)))));
  const Floats density = .39894228f * floats_of(bits_of(two_to_f) + (bits_of(whole) << 23));
  const Floats t = 1.f / (1.f + .2316419f * size);
  const Floats tail =
      density * t *
      (.31938153f +
       t * (-.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const Floats below = x < 0 ? tail : 1.f - tail;
  derivative = below + x * density;
  return x * below;
}

template <Activation kActivation, class Trace, bool kResidual>
void write_places(const Epilogue& e, const Place* places, int total, int64_t first, int count) {
  const float *centre = &e.centre[first], *scale = &e.scale[first], *shift = &e.shift[first];
  const float* const residual = e.residual;
  float* const target = e.target;
  void* const trace = e.trace;
  for (int i = 0; i < total; ++i) {
    const float* sums = places[i].sums;
    const int64_t start = places[i].pixel * e.channels + first;
    for_vectors<float>(
        count, DNC_VECTOR_BODY(c, n) {
          Floats kept = load(sums + c) - load(centre + c),
                 y = kept * load(scale + c) + load(shift + c);
          Words open = ~Words{};
          if constexpr (kResidual) y += load(residual + start + c, n);
          if constexpr (kActivation == kRelu) y = floats_of(bits_of(y) & (open = ~(Words)(y <= 0)));
          if constexpr (kActivation == kGelu) y = gelu(y, kept);
          Trace::write(trace, start + c, kept, open, n);
          store(target + start + c, y, n);
        });
  }
}

// The normalisation's scale for each channel, or 1, padded to whole vectors.
std::vector<float> scales(const Arguments& args, int64_t channels) {
  const float *weight = args.tensor("weight").as<float>(),
              *variance = args.tensor("variance").as<float>();
  const float eps = args.real("eps");
  std::vector<float> scale(round_up(channels, kStep), 1.f);
  for (int64_t c = 0; weight && c < channels; ++c)
    scale[c] = weight[c] / std::sqrt(variance[c] + eps);
  return scale;
}

struct Backward {
  const float *grad_y, *grad_twin, *scale;
  const void* trace;
  float *grad_sum, *grad_residual;
  int64_t channels;

  // Adds grad·trace to `products`, and grad to `grads`.
  template <Activation kActivation, class Trace>
  static void run(const Backward p, int64_t first, int64_t end, float* products, float* grads) {
    for (int64_t row = first; row < end; ++row) {
      for_vectors<float>(
          p.channels, DNC_VECTOR_BODY(c, n) {
            const int64_t at = row * p.channels + c;
            Words open;
            const Floats kept = Trace::read(p.trace, at, open, n);
            Floats grad = load(p.grad_y + at, n);
            if (p.grad_twin) grad += load(p.grad_twin + at, n);
            if constexpr (kActivation == kRelu) grad = floats_of(bits_of(grad) & -open);
            if constexpr (kActivation == kGelu) grad *= kept;
            if (p.grad_residual) store(p.grad_residual + at, grad, n);
            store(p.grad_sum + at, grad * load(p.scale + c), n);
            store(products + c, load(products + c) + grad * kept);
            store(grads + c, load(grads + c) + grad);
          });
    }
  }
};

// grad_channels (3, channels) gets the gradients of the norm's weight and bias, and the
// convolution's bias. Slabs of rows are summed apart, so the bits do not depend on the threads.
DNC_KERNEL(epilogue_backward) {
  const Tensor& grad_y = args.tensor("grad_y");
  const int64_t channels = grad_y.size(3), rows = grad_y.size(0) * grad_y.size(1) * grad_y.size(2);
  const std::vector<float> scale = scales(args, channels);
  const Backward p{.grad_y = grad_y.as<float>(),
                   .grad_twin = args.tensor("grad_twin").as<float>(),
                   .scale = scale.data(),
                   .trace = args.tensor("trace").data,
                   .grad_sum = output<float>(args.tensor("grad_sum")),
                   .grad_residual = output<float>(args.tensor("grad_residual")),
                   .channels = channels};
  const int64_t slab = std::max<int64_t>(32, ceil_div(rows, 64)), slabs = ceil_div(rows, slab);
  const int64_t width = scale.size(), step = 2 * width + 32;  // no two slabs share a cache line
  std::vector<float> sums(slabs * step);
  with_options(args.integer("activation"), args.tensor("trace"),
               [&]<Activation kActivation, class Trace>() {
                 parallel_for(slabs, args.threads, [&](int64_t i, int) {
                   float* mine = &sums[i * step];
                   Backward::run<kActivation, Trace>(p, i * slab, std::min(rows, (i + 1) * slab),
                                                     mine, mine + width);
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

}  // namespace

Epilogue::Epilogue(const Arguments& args, float* target, int64_t channels)
    : target(target),
      residual(args.tensor("residual").as<float>()),
      trace(args.tensor("trace").data),
      channels(channels),
      centre(round_up(channels, kStep)),
      scale(scales(args, channels)),
      shift(centre) {
  if (const float* mean = args.tensor("mean").as<float>()) {
    std::copy_n(mean, channels, centre.begin());
    std::copy_n(args.tensor("bias").as<float>(), channels, shift.begin());
  }
  const float* conv_bias = args.tensor("conv_bias").as<float>();
  for (int64_t c = 0; conv_bias && c < channels; ++c) centre[c] -= conv_bias[c];
  with_options(args.integer("activation"), args.tensor("trace"),
               [&]<Activation kActivation, class Trace>() {
                 write_ = residual ? write_places<kActivation, Trace, true>
                                   : write_places<kActivation, Trace, false>;
               });
}

}  // namespace dnc::cpu::packed
