// Hadamard's transform along the depth of both operands, which multiplies their product by its
// size.
//
// A transformer has a few channels that are far larger than the others, and they would take all of
// a row's 8 bits. The transform shares each value out evenly over a group of channels. Random
// signs come first, or it would gather into one value what a row's channels have in common.
#pragma once

#include <array>

#include "panel.h"
#include "products.h"

namespace dnc::cpu {

// The channels that are mixed, of a depth that is a multiple of 64.
constexpr int64_t rotated_group(int64_t depth) { return depth % 128 ? 64 : 128; }

alignas(64) inline constexpr auto kSigns = [] {
  std::array<float, 128> signs;
  uint32_t state = 1;
  for (float& sign : signs) sign = (state = state * 1664525 + 1013904223) >> 31 ? -1 : 1;
  return signs;
}();

// (a, b) → (a + b, a − b), for the lanes that lie kApart apart, and then for all wider spans.
template <int kApart = 1, size_t... kLane>
DNC_INLINE Floats rotate_lanes(Floats x, std::index_sequence<kLane...> lanes) {
  if constexpr (kApart == kLanes<float>) {
    return x;
  } else {
#ifdef __clang__
    const Floats other = __builtin_shufflevector(x, x, (kLane ^ kApart)...);
#else
    const Floats other = __builtin_shuffle(x, Vec<int32_t>{int32_t(kLane ^ kApart)...});
#endif
    return rotate_lanes<2 * kApart>(other + x * Floats{(kLane & kApart ? -1.f : 1.f)...}, lanes);
  }
}

// The same between kCount vectors, which lie `step` apart in `to`.
template <int kCount, class Read>
DNC_INLINE void rotate_vectors(Read read, float* to, int64_t step) {
  Floats x[kCount];
  DNC_UNROLL for (int i = 0; i < kCount; ++i) x[i] = read(i);
  DNC_UNROLL for (int apart = 1; apart < kCount; apart *= 2) {
    DNC_UNROLL for (int i = 0; i < kCount; ++i) {
      if (i & apart) continue;
      const Floats a = x[i], b = x[i + apart];
      x[i] = a + b, x[i + apart] = a - b;
    }
  }
  DNC_UNROLL for (int i = 0; i < kCount; ++i) store(to + i * step, x[i]);
}

// A row of a left operand. `to` may be `from`.
inline void rotate_row(const float* from, float* to, int64_t depth) {
  constexpr int kStep = kLanes<float>;
  const auto in_groups = [&]<int kGroup>() {
    for (int64_t d = 0; d < depth; d += kGroup) {
      const auto read = [&](int i) DNC_ALWAYS {
        return rotate_lanes(load(from + d + i * kStep) * load(&kSigns[i * kStep]),
                            std::make_index_sequence<kStep>{});
      };
      rotate_vectors<kGroup / kStep>(read, to + d, kStep);
    }
  };
  rotated_group(depth) == 64 ? in_groups.template operator()<64>()
                             : in_groups.template operator()<128>();
}

// A panel (depth, kPanel) of a right operand, in place. It is also divided by the group's size.
inline void rotate_panel(float* values, int64_t depth) {
  constexpr int kWide = kPanel<float>, kStep = kLanes<float>;
  const int64_t group = rotated_group(depth);
  const float share = 1.f / group;
  // Over kCount rows that lie `apart`, in every run of kCount·apart.
  const auto pass = [&]<int kCount>(int64_t apart, auto factor) {
    for (float* run = values; run < values + depth * kWide; run += kCount * apart * kWide) {
      for (float* at = run; at < run + apart * kWide; at += kStep) {
        const auto read = [&](int i) DNC_ALWAYS {
          return load(at + i * apart * kWide) * factor((run - values) / kWide + i);
        };
        rotate_vectors<kCount>(read, at, apart * kWide);
      }
    }
  };
  pass.template operator()<8>(1, [&](int64_t d) { return kSigns[d & (group - 1)] * share; });
  const auto one = [](int64_t) { return 1.f; };
  group == 64 ? pass.template operator()<8>(8, one) : pass.template operator()<16>(8, one);
}

}  // namespace dnc::cpu
