// A packed layer's two passes, each a few kernels in one launch. Between launches Python would run
// on cold caches, for a fifth of a small step. What passes from kernel to kernel stays in scratch.
#include "packed.h"
#include "stages.h"

namespace dnc::cpu::packed {
namespace {

using Changes = std::initializer_list<std::pair<const char*, Arguments::Value>>;

Arguments with(Arguments args, Changes changes) {
  for (const auto& [name, value] : changes) args.set(name, value);
  return args;
}

// The filters that were given, or fresh ones.
Tensor filters_of(const Arguments& args, int64_t backward) {
  if (args.tensor("filters").data) return args.tensor("filters");
  const int64_t size = args.integer("packed_size");
  const Tensor filters{workspace<int32_t>(size), DType::kInt32, {size}};
  pack_filters(with(args, {{"filters", filters}, {"backward", backward}}));
  return filters;
}

void atoms_gradient(const Arguments& args, Tensor x, Tensor grad) {
  if (const int64_t count = args.integer("sample")) {
    const auto size = [&](const Tensor& t) {
      return (count + 1) * t.size(1) * t.size(2) * t.size(3);
    };
    Tensor x_sample = x, grad_sample = grad;
    x_sample.shape[0] = grad_sample.shape[0] = count + 1;
    int32_t* const room = workspace<int32_t>(round_up(size(x), kLine) + size(grad));
    x_sample.data = room, grad_sample.data = room + round_up(size(x), kLine);
    sample_images(
        with(args, {{"grad", grad}, {"x_sample", x_sample}, {"grad_sample", grad_sample}}));
    x = x_sample, grad = grad_sample;
  }
  const BackwardParams<float> p(with(
      args,
      {{"x", x}, {"grad_y", grad}, {"grad_x", Tensor{}}, {"coefficients", args.tensor("weight")}}));
  if (!args.integer("tile")) return fused_backward(p, args.threads);
  const bool narrow = BFloat16::kNative && args.integer("sample") && args.integer("product");
  winograd_gradient(p, narrow, args.threads);
}

DNC_KERNEL(packed_forward) {
  convolve(with(args, {{"source", args.tensor("x")},
                       {"target", args.tensor("y")},
                       {"filters", filters_of(args, false)},
                       {"backward", int64_t{false}}}));
}

// Without `grad_sum`, there was no epilogue. Other gradients that are None are not wanted.
DNC_KERNEL(packed_backward) {
  const bool epilogue = args.tensor("grad_sum").data;
  if (epilogue) epilogue_backward(args);
  const Tensor& grad = args.tensor(epilogue ? "grad_sum" : "grad_y");
  if (args.tensor("grad_atoms").data) atoms_gradient(args, args.tensor("x"), grad);
  if (!args.tensor("grad_x").data) return;
  convolve(with(args, {{"source", grad},
                       {"target", args.tensor("grad_x")},
                       {"filters", filters_of(args, true)},
                       {"backward", int64_t{true}},
                       {"activation", int64_t{0}},
                       {"bias", Tensor{}},
                       {"norm_weight", Tensor{}},
                       {"mean", Tensor{}},
                       {"residual", Tensor{}},
                       {"trace", Tensor{}}}));
}

}  // namespace
}  // namespace dnc::cpu::packed
