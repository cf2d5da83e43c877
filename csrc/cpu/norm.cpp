// Frozen normalisation, residual and ReLU in one pass each way, with channels across the lanes.
#include "norm.h"

#include <cmath>
#include <vector>

#include "cpu/simd.h"

namespace dnc::norm {
namespace {

using namespace dnc::cpu;

// Gradients are summed over slabs of this many rows, and then over the slabs in order, so the
// result does not depend on the number of threads.
constexpr int64_t kSlabRows = 128;

template <class T>
std::vector<T> scales(const Channels<T>& norm, int channels) {
  std::vector<T> scale(channels);
  for (int c = 0; c < channels; ++c)
    scale[c] = norm.weight[c] / std::sqrt(norm.variance[c] + norm.eps);
  return scale;
}

template <class T>
void forward(const Forward<T, T> p, int threads) {
  const std::vector<T> owned = scales(p.norm, p.channels);
  const T* scale = owned.data();
#pragma omp parallel for num_threads(threads) firstprivate(p, scale)
  for (int64_t row = 0; row < p.rows; ++row)
    for_vectors<T>(
        p.channels, DNC_VECTOR_BODY(c, n) {
          const int64_t at = row * p.channels + c;
          const Vec<T> centred = load(p.x + at, n) - load(p.norm.mean + c, n);
          Vec<T> y = centred * load(scale + c, n) + load(p.norm.bias + c, n);
          if (p.residual) y += load(p.residual + at, n);
          if (p.relu) y = y < 0 ? Vec<T>{} : y;  // keeps a NaN
          store(p.y + at, y, n);
        });
}

template <class T>
void backward(const Backward<T, T> p, int threads) {
  const std::vector<T> owned = scales(p.norm, p.channels);
  const T* scale = owned.data();
  const int64_t slabs = ceil_div(p.rows, kSlabRows), width = round_up(p.channels, kLanes<T>);
  std::vector<T> sums(slabs * 2 * width);  // of grad·centred, and of grad
#pragma omp parallel for num_threads(threads) firstprivate(p, scale)
  for (int64_t slab = 0; slab < slabs; ++slab) {
    T *products = sums.data() + slab * 2 * width, *grads = products + width;
    for (int64_t row = slab * kSlabRows; row < std::min(p.rows, (slab + 1) * kSlabRows); ++row)
      for_vectors<T>(
          p.channels, DNC_VECTOR_BODY(c, n) {
            const int64_t at = row * p.channels + c;
            const Vec<T> centred = load(p.x + at, n) - load(p.norm.mean + c, n),
                         s = load(scale + c, n);
            Vec<T> grad = load(p.grad_y + at, n);
            if (p.grad_twin) grad += load(p.grad_twin + at, n);
            if (p.relu) {
              const Vec<T> y = p.y ? load(p.y + at, n) : centred * s + load(p.norm.bias + c, n);
              grad = y <= 0 ? Vec<T>{} : grad;
            }
            if (p.grad_x) store(p.grad_x + at, grad * s, n);
            if (p.grad_residual) store(p.grad_residual + at, grad, n);
            store(products + c, load(products + c) + grad * centred);
            store(grads + c, load(grads + c) + grad);
          });
  }
  if (!p.grad_affine) return;
  std::vector<double> total(2 * width);
  for (int64_t slab = 0; slab < slabs; ++slab)
    for (int64_t i = 0; i < 2 * width; ++i) total[i] += sums[slab * 2 * width + i];
  for (int c = 0; c < p.channels; ++c) {
    p.grad_affine[c] = total[c] / std::sqrt(p.norm.variance[c] + p.norm.eps);
    p.grad_affine[p.channels + c] = total[width + c];
  }
}

template <class T>
void pool(const Pool<T, T> p, int threads) {
#pragma omp parallel for num_threads(threads) firstprivate(p)
  for (int64_t line = 0; line < p.batch * p.out_h; ++line) {
    const T* image = p.x + line / p.out_h * p.in_h * p.in_w * p.channels;
    const int top = line % p.out_h * p.stride - p.padding;
    const int64_t first_i = std::max(top, 0), end_i = std::min(top + p.kernel, p.in_h);
    for (int column = 0; column < p.out_w; ++column) {
      const int left = column * p.stride - p.padding;
      const int first_j = std::max(left, 0), end_j = std::min(left + p.kernel, p.in_w);
      for_vectors<T>(
          p.channels, DNC_VECTOR_BODY(c, n) {
            const Vec<T> sign = load(p.weight + c, n) < 0 ? broadcast<T>(-1) : broadcast<T>(1);
            Vec<T> best = broadcast<T>(-INFINITY);
            auto invalid = best != best;
            for (int64_t i = first_i; i < end_i; ++i)
              for (int j = first_j; j < end_j; ++j) {
                const Vec<T> value = sign * load(image + (i * p.in_w + j) * p.channels + c, n);
                best = best > value ? best : value;
                invalid |= value != value;
              }
            store(p.y + (line * p.out_w + column) * p.channels + c,
                  invalid ? broadcast<T>(NAN) : sign * best, n);
          });
    }
  }
}

bool is_double(const Arguments& args) { return args.tensor("x").dtype == DType::kFloat64; }

DNC_KERNEL(norm_forward) {
  if (is_double(args)) return forward(forward_params<double, double>(args), args.threads);
  forward(forward_params<float, float>(args), args.threads);
}

DNC_KERNEL(norm_backward) {
  if (is_double(args)) return backward(backward_params<double, double>(args), args.threads);
  backward(backward_params<float, float>(args), args.threads);
}

DNC_KERNEL(signed_pool) {
  if (is_double(args)) return pool(pool_params<double, double>(args), args.threads);
  pool(pool_params<float, float>(args), args.threads);
}

}  // namespace
}  // namespace dnc::norm
