// An AtomLinear's weight from its factors, and its atoms' gradient from the weight's.
//
// Both take one row of blocks at a time, as a matrix (blocks, side²) that stays in the cache.
#include <vector>

#include "conv_params.h"
#include "panel.h"

namespace dnc::cpu {
namespace {

constexpr int kWide = kPanel<float>;

// coefficients (down, across, m), atoms (m, side, side), and a weight (down·side, across·side).
struct Blocks {
  const float* coefficients;
  int64_t down, across, m, side;
  int64_t area = side * side, width = round_up(area, kWide), row_size = across * area;

  Blocks(const Tensor& codes, const Tensor& atoms)
      : coefficients(codes.as<float>()),
        down(codes.size(0)),
        across(codes.size(1)),
        m(codes.size(2)),
        side(atoms.size(1)) {}

  // Calls copy(offset in the weight's rows, offset in (across, width), bytes) for each block's
  // lines.
  template <class Copy>
  DNC_INLINE void for_lines(Copy copy) const {
    const auto lines = [&](auto length) {
      for (int64_t i = 0; i < length; ++i) {
        for (int64_t b = 0; b < across; ++b) {
          copy((i * across + b) * length, b * width + i * length, length * sizeof(float));
        }
      }
    };
    side == 8 ? lines(std::integral_constant<int64_t, 8>{}) : lines(side);  // 8 is one move
  }
};

DNC_KERNEL(compose_blocks) {
  const Blocks p(args.tensor("coefficients"), args.tensor("atoms"));
  const float* const atoms = args.tensor("atoms").as<float>();
  float* const weight = output<float>(args.tensor("weight"));
  float* const panels = workspace<float>((p.m + args.threads * p.across) * p.width);
  for (int64_t t = 0; t < p.area; t += kWide) {
    for (int64_t k = 0; k < p.m; ++k) {
      read_panel(atoms + k * p.area + t, p.area - t, panels + t * p.m + k * kWide);
    }
  }
  parallel_for(p.down, args.threads, [&](int64_t row, int thread) {
    float* const blocks = panels + (p.m + thread * p.across) * p.width;
    const Scalars<float> codes{p.coefficients + row * p.across * p.m, p.m, 1};
    for (int64_t t = 0; t < p.area; t += kWide) {
      multiply(codes, panels + t * p.m, p.across, p.m, blocks + t, p.width, false);
    }
    p.for_lines([&](int64_t in_weight, int64_t in_blocks, size_t bytes) {
      std::memcpy(weight + row * p.row_size + in_weight, blocks + in_blocks, bytes);
    });
  });
}

// Each thread's share of the rows is summed apart, so the same threads give the same bits.
DNC_KERNEL(contract_blocks) {
  const Blocks p(args.tensor("coefficients"), args.tensor("grad_atoms"));
  const float* const grad = args.tensor("grad_weight").as<float>();
  const int64_t parts = args.threads, part_size = (p.m + p.across) * p.width + p.across * kWide;
  float* const memory = workspace<float>(parts * part_size);
  parallel_for(parts, args.threads, [&](int64_t part, int) {
    float *const sums = memory + part * part_size, *const blocks = sums + p.m * p.width;
    float* const panel = blocks + p.across * p.width;
    std::fill(sums, panel, 0.f);
    for (int64_t row = p.down * part / parts; row < p.down * (part + 1) / parts; ++row) {
      p.for_lines([&](int64_t in_weight, int64_t in_blocks, size_t bytes) {
        std::memcpy(blocks + in_blocks, grad + row * p.row_size + in_weight, bytes);
      });
      const Scalars<float> codes{p.coefficients + row * p.across * p.m, 1, p.m};
      for (int64_t t = 0; t < p.area; t += kWide) {
        for (int64_t b = 0; b < p.across; ++b) {
          read_panel(blocks + b * p.width + t, kWide, panel + b * kWide);
        }
        multiply(codes, panel, p.m, p.across, sums + t, p.width, true);
      }
    }
  });
  float* const out = args.tensor("grad_atoms").as<float>();
  std::fill_n(out, p.m * p.area, 0.f);
  for (const float* sums = memory; sums < memory + parts * part_size; sums += part_size) {
    for (int64_t k = 0; k < p.m; ++k) {
      for (int64_t t = 0; t < p.area; ++t) out[k * p.area + t] += sums[k * p.width + t];
    }
  }
}

}  // namespace
}  // namespace dnc::cpu
