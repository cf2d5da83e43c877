// What the packing of filters and the packed convolution agree on.
//
// A pass convolves a source (X, or dY) into a target (Y, or dX) as one matrix product for each
// point: rows (tiles or pixels) × depth, times depth × target channels. Winograd's forms have
// several points and the source's channels as depth. The direct form has one, and taps × channels.
#pragma once

#include <vector>

#include "panel.h"
#include "products.h"
#include "winograd_schemes.h"

namespace dnc::cpu::packed {

constexpr int kWide = kPanel<float>, kStep = kLanes<float>;
constexpr int kLine = 16;  // words in a cache line; depth is padded to whole lines
constexpr int kLargestGroup = 128;
constexpr int kWidest = 32;  // the panel of any instruction set; targets are padded to it

// Filters lie in the order of their use: (group, point, panel, kHead + words, kWide). A panel's
// head holds its columns' units and, for Int8, their offsets. Word w of a narrow column holds the
// value at first_of(w), and those that follow a vector apart.
template <class Product>
struct Layout {
  static constexpr int kPer = Product::kPerWord, kHead = 1 + kLifted<Product>;

  int points;
  int64_t depth, targets;
  int64_t words = ceil_div(depth, kLine* kPer) * kLine;
  int64_t width = round_up(targets, kWidest);
  // The target channels whose sums are held at once.
  int64_t group = std::min<int64_t>(width, points > 1 && depth <= 128 ? 64 : kLargestGroup);

  static int64_t first_of(int64_t word) { return kPer * word - (kPer - 1) * (word % kStep); }
  int64_t padded_depth() const { return words * kPer; }
  int64_t size() const { return points * (kHead + words) * width; }

  int64_t panel(int point, int64_t channel) const {
    const int64_t first = channel / group * group;
    return (kHead + words) *
           (first * points + point * std::min(group, width - first) + channel - first);
  }
};

// What the lift of the rows adds to each column's sums, negated: the bits that they start from.
template <class Product>
void write_offsets(int64_t words, float* panel) {
  if constexpr (kLifted<Product>) {
    typename Product::Sum sums[2][kPanelVectors] = {};
    for (const float *at = panel + 2 * kWide, *end = at + words * kWide; at < end;) {
      DNC_UNROLL for (int i = 0; i < 2; ++i, at += kWide) {
        Product::add(sums[i][0], sums[i][1], Words{} + Product::kLift * 0x01010101u,
                     bits_of(load(at)), bits_of(load(at + kStep)));
      }
    }
    for (int v = 0; v < kPanelVectors; ++v) {
      store(panel + kWide + v * kStep, (Floats) - (sums[0][v] + sums[1][v]));
    }
  }
}

// Finishes a panel whose `values` (depth, panel) are written. For float32 they lie in it already.
template <class Product>
void finish_panel(const Layout<Product>& layout, float* values, float* panel) {
  std::fill(values + layout.depth * kWide, values + layout.padded_depth() * kWide, 0.f);
  std::fill_n(panel, kWide, 1.f);
  if constexpr (kInHalves<Product>) {
    Floats sizes[2][kPanelVectors] = {};
    for (int64_t word = 0; word < layout.words; ++word) {
      const float* first = values + layout.first_of(word) * kWide;
      DNC_UNROLL for (int i = 0; i < 4 * kPanelVectors; ++i) {
        const int byte = i / kPanelVectors, v = i % kPanelVectors;
        sizes[byte / 2][v] =
            Product::grow(sizes[byte / 2][v], load(first + (byte * kWide + v) * kStep));
      }
    }
    for (int c = 0; c < kWide; ++c) {
      panel[c] =
          Product::unit(std::max(sizes[0][c / kStep][c % kStep], sizes[1][c / kStep][c % kStep]));
    }
  } else if constexpr (Product::kScaled) {
    Floats sizes[4 * kPanelVectors] = {};
    for (int64_t d = 0; d < layout.padded_depth(); d += 4) {
      DNC_UNROLL for (int i = 0; i < 4 * kPanelVectors; ++i) {
        sizes[i] = Product::grow(sizes[i], load(values + d * kWide + i * kStep));
      }
    }
    for (int i = 3 * kPanelVectors; i-- > 0;) {
      sizes[i] = Product::join(sizes[i], sizes[i + kPanelVectors]);
    }
    for (int c = 0; c < kWide; ++c) panel[c] = Product::unit(sizes[c / kStep][c % kStep]);
  }
  if constexpr (Product::kPerWord > 1) {
    const Floats factors[] = {1 / load(panel), 1 / load(panel + kStep)};
    for (int64_t w = 0; w < layout.words; ++w) {
      DNC_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const float* first = values + layout.first_of(w) * kWide + v * kStep;
        const auto value = [&](int i) { return load(first + i * kStep * kWide); };
        store(panel + (layout.kHead + w) * kWide + v * kStep, word_of<Product>(value, factors[v]));
      }
    }
  }
  write_offsets<Product>(layout.words, panel);
}

struct Tap {
  int index, down, right;  // which of the kernel's, and where it reads
  bool fresh = true;       // whether no earlier target pixel has met that source pixel
};

// The target pixels from (top, left) on, a stride apart, which all meet the same taps.
struct Phase {
  int top, left;
  std::vector<Tap> taps;
};

// A convolution's options, as ops/packed/form.py gives them.
struct Form {
  int kernel[2], stride[2], padding[2], dilation[2];
  int tile;  // the side of Winograd's tiles, or 0 for the direct form
  int product;
  bool backward;

  explicit Form(const Arguments& args)
      : tile(args.integer("tile")),
        product(args.integer("product")),
        backward(args.integer("backward")) {
    for (int axis = 0; axis < 2; ++axis) {
      const auto option = [&](const char* name) { return args.integers(name).at(axis); };
      kernel[axis] = option("kernel_size"), stride[axis] = option("stride");
      padding[axis] = option("padding"), dilation[axis] = option("dilation");
      require(kernel[axis] > 0 && stride[axis] > 0 && dilation[axis] > 0, "a step is not positive");
      require(!tile || (kernel[axis] == 3 && stride[axis] == 1 && padding[axis] == 1 &&
                        dilation[axis] == 1),
              "Winograd needs a 3x3 kernel with stride, padding and dilation 1");
    }
  }

  // Forward there is one. Backward there is one for each remainder of the stride, so that no
  // product is spent on the zeros between dY's pixels.
  std::vector<Phase> phases() const {
    std::vector<Phase> all;
    for (int top = 0; top < (backward ? stride[0] : 1); ++top) {
      for (int left = 0; left < (backward ? stride[1] : 1); ++left) {
        all.push_back({top, left, {}});
        for (int t = 0; t < kernel[0] * kernel[1]; ++t) {
          const int y = t / kernel[1] * dilation[0] - padding[0];
          const int x = t % kernel[1] * dilation[1] - padding[1];
          if (!backward) {
            all.back().taps.push_back({t, y, x});
          } else if ((top - y) % stride[0] == 0 && (left - x) % stride[1] == 0) {
            all.back().taps.push_back({t, (top - y) / stride[0], (left - x) / stride[1]});
          }
        }
        const int step[] = {backward ? 1 : stride[0], backward ? 1 : stride[1]};
        for (std::vector<Tap>& taps = all.back().taps; Tap& tap : taps) {
          const Tap& last = backward ? taps.front() : taps.back();
          tap.fresh = tap.down + step[0] > last.down && tap.right + step[1] > last.right;
        }
      }
    }
    return all;
  }
};

template <class Scheme>
constexpr int kPointsOf = Scheme::kFilter.kRows * Scheme::kFilter.kRows;

// Packed filters travel as int32, since their words need not be valid floats.
inline float* words_of(const Tensor& filters, int64_t expected) {
  require(filters.shape == std::vector<int64_t>{expected}, "the packed filters have another form");
  return reinterpret_cast<float*>(filters.as<int32_t>());
}

template <class Product>
int64_t direct_size(const std::vector<Phase>& phases, int64_t sources, int64_t targets) {
  int64_t size = 0;
  for (const Phase& phase : phases) {
    size += Layout<Product>{1, sources * std::ssize(phase.taps), targets}.size();
  }
  return size;
}

}  // namespace dnc::cpu::packed
