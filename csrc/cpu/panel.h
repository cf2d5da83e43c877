// The register-tiled building blocks of the CPU convolutions. All work on panels: runs of channels
// two vectors wide, zero-filled past the last channel.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

#include "parallel.h"
#include "simd.h"

namespace dnc::cpu {

constexpr int kPanelVectors = 2;

template <class T>
constexpr int kPanel = kPanelVectors * kLanes<T>;

// Rows of the product's register tile. 6 × 2 sums, 2 operands and a broadcast fill 16 registers.
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;

// Calls body.operator()<count>() for a count between 1 and kMost that is known only at run time.
template <int kMost, class Body>
DNC_INLINE void with_constant(int count, Body&& body) {
  if (count >= kMost) {
    body.template operator()<kMost>();
  } else if constexpr (kMost > 1) {
    with_constant<kMost - 1>(count, body);
  }
}

// Scratch memory that stays with the calling thread, since fresh pages cost a fault each.
// It is valid until that thread's next call. Ask for it outside the parallel region: it can throw.
template <class T>
T* workspace(int64_t count) {
  thread_local std::unique_ptr<T, decltype(&std::free)> memory(nullptr, &std::free);
  thread_local int64_t capacity = 0;
  if (count > capacity) {
    capacity = 0;
    memory.reset(static_cast<T*>(std::aligned_alloc(64, round_up(count * sizeof(T), 64))));
    if (!memory) throw std::bad_alloc();
    capacity = count;
  }
  return memory.get();
}

// Copies `count` channels into a panel, and zeros the rest; a null `from` is padding.
template <class T>
DNC_INLINE void read_panel(const T* from, int64_t count, T* panel) {
  DNC_UNROLL for (int at = 0; at < kPanel<T>; at += kLanes<T>) {
    store(panel + at, from ? load(from + at, count - at) : Vec<T>{});
  }
}

template <class T>
DNC_INLINE void write_panel(const T* panel, int64_t count, T* to) {
  DNC_UNROLL for (int at = 0; at < kPanel<T>; at += kLanes<T>) {
    store(to + at, load(panel + at), count - at);
  }
}

// Each 128 bits of the result interleave the lower or upper halves of a's and b's, by kRun lanes.
template <int kRun, bool kUpper, size_t... kLane>
DNC_INLINE Vec<float> interleave(Vec<float> a, Vec<float> b, std::index_sequence<kLane...>) {
  constexpr auto source = [](int lane) {
    const int within = kRun == 1 ? lane % 4 / 2 : lane % 2;
    return lane / kRun % 2 * kLanes<float> + lane / 4 * 4 + 2 * kUpper + within;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(kLane)...);
#else
  return __builtin_shuffle(a, b, Vec<int32_t>{source(kLane)...});
#endif
}

// to[i·to_step + lane] = from[lane·lane_step + i], for four i and one vector of lanes. Each 128
// bits of a register are loaded from a row of their own, so that only the cheap shuffles remain.
DNC_INLINE void transpose_four(const float* from, int64_t lane_step, float* to, int64_t to_step) {
  const auto gather = [&](int row) {
    const auto quad = [&](int i) { return (const float (*)[4])(from + (row + 4 * i) * lane_step); };
    Vec<float> x;
#if defined(DNC_AVX512)
    asm("vbroadcastf32x4 %1, %0\n\tvinsertf32x4 $1, %2, %0, %0\n\t"
        "vinsertf32x4 $2, %3, %0, %0\n\tvinsertf32x4 $3, %4, %0, %0"
        : "=v"(x)
        : "m"(*quad(0)), "m"(*quad(1)), "m"(*quad(2)), "m"(*quad(3)));
#elif defined(DNC_AVX2)
    asm("vbroadcastf128 %1, %0\n\tvinsertf128 $1, %2, %0, %0"
        : "=x"(x)
        : "m"(*quad(0)), "m"(*quad(1)));
#else
    for (int i = 0; i < kVectorBytes / 16; ++i) std::memcpy((char*)&x + 16 * i, quad(i), 16);
#endif
    return x;
  };
  constexpr std::make_index_sequence<kLanes<float>> kAll;
  const Vec<float> a = gather(0), b = gather(1), c = gather(2), d = gather(3);
  const Vec<float> low_ab = interleave<1, false>(a, b, kAll),
                   high_ab = interleave<1, true>(a, b, kAll);
  const Vec<float> low_cd = interleave<1, false>(c, d, kAll),
                   high_cd = interleave<1, true>(c, d, kAll);
  store(to, interleave<2, false>(low_ab, low_cd, kAll));
  store(to + to_step, interleave<2, true>(low_ab, low_cd, kAll));
  store(to + 2 * to_step, interleave<2, false>(high_ab, high_cd, kAll));
  store(to + 3 * to_step, interleave<2, true>(high_ab, high_cd, kAll));
}

// to[i·to_step + lane] = from[lane·lane_step + i], for i < count; lanes from `lanes` on are zero.
template <class T>
void transpose_panel(const T* from, int64_t lane_step, int64_t lanes, int64_t count, T* to,
                     int64_t to_step) {
  if constexpr (sizeof(T) == 4) {
    if (lanes >= kPanel<T> && count >= 4) {
      _Pragma("GCC unroll 1") for (int lane = 0; lane < kPanel<T>; lane += kLanes<T>) {
        for (int64_t next = 0; next < count; next += 4) {
          const int64_t i = std::min(next, count - 4);  // the last four may overlap
          transpose_four(from + lane * lane_step + i, lane_step, to + i * to_step + lane, to_step);
        }
      }
      return;
    }
  }
  const int valid = std::min<int64_t>(lanes, kPanel<T>);
  for (int64_t i = 0; i < count; ++i) {
    if (valid < kPanel<T>) read_panel<T>(nullptr, 0, to + i * to_step);
    for (int lane = 0; lane < valid; ++lane) to[i * to_step + lane] = from[lane * lane_step + i];
  }
}

// A matrix of scalars, read one broadcast at a time.
template <class T>
struct Scalars {
  const T* data;
  int64_t row_step, depth_step;
};

template <int kRows, class T>
DNC_INLINE void multiply_tile(Scalars<T> a, const T* b, int64_t depth, T* c, int64_t c_step,
                              bool add) {
  Vec<T> sums[kRows][kPanelVectors];
  DNC_UNROLL for (int r = 0; r < kRows; ++r) {
    DNC_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Vec<T>{};
  }
  _Pragma("GCC unroll 2") for (int64_t d = 0; d < depth; ++d) {
    DNC_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec<T> scalar = broadcast(a.data[r * a.row_step + d * a.depth_step]);
      DNC_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] += scalar * load(b + d * kPanel<T> + v * kLanes<T>);
      }
    }
  }
  DNC_UNROLL for (int r = 0; r < kRows; ++r) {
    DNC_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      T* to = c + r * c_step + v * kLanes<T>;
      store(to, add ? sums[r][v] + load(to) : sums[r][v]);
    }
  }
}

// c (rows, panel) = a (rows, depth) · b (depth, panel), or += with `add`. c's rows are c_step
// apart.
template <class T>
__attribute__((noinline)) void multiply(Scalars<T> a, const T* b, int64_t rows, int64_t depth, T* c,
                                        int64_t c_step, bool add) {
  while (rows > 0) {
    // Two even tiles beat a full one and a sliver, which would wait on its few sums.
    const int tile = rows >= 2 * kTileRows ? kTileRows : rows > kTileRows ? (rows + 1) / 2 : rows;
    with_constant<kTileRows>(tile, [&]<int kRows>() __attribute__((always_inline)) {
      multiply_tile<kRows>(a, b, depth, c, c_step, add);
    });
    a.data += tile * a.row_step;
    c += tile * c_step;
    rows -= tile;
  }
}

// The atoms' gradient: sums (m, taps) += Σ over items and lanes of a (items, m, panel) times
// b (items, taps, panel). The lanes of each sum are added later, by AtomGradient.
template <class T>
void contract(const T* a, int m, const T* b, int taps, int64_t items, Vec<T>* sums) {
  constexpr int kSide = 3;
  for (int k = 0; k < m; k += kSide) {
    for (int t = 0; t < taps; t += kSide) {
      Vec<T> tile[kSide][kSide] = {};
      int64_t a_at[kSide], b_at[kSide];  // past the edge, repeat the last row and drop its sums
      DNC_UNROLL for (int i = 0; i < kSide; ++i) {
        a_at[i] = std::min(k + i, m - 1) * int64_t{kPanel<T>};
        b_at[i] = std::min(t + i, taps - 1) * int64_t{kPanel<T>};
      }
      for (int64_t item = 0; item < items; ++item) {
        DNC_UNROLL for (int at = 0; at < kPanel<T>; at += kLanes<T>) {
          const T *left = a + item * m * kPanel<T> + at, *right = b + item * taps * kPanel<T> + at;
          DNC_UNROLL for (int i = 0; i < kSide; ++i) {
            DNC_UNROLL for (int j = 0; j < kSide; ++j) {
              tile[i][j] += load(left + a_at[i]) * load(right + b_at[j]);
            }
          }
        }
      }
      DNC_UNROLL for (int i = 0; i < kSide; ++i) {
        DNC_UNROLL for (int j = 0; j < kSide; ++j) {
          if (k + i < m && t + j < taps) sums[int64_t{k + i} * taps + t + j] += tile[i][j];
        }
      }
    }
  }
}

// One set of sums per thread, added in thread order. With a static schedule, the same inputs and
// thread count give the same bits.
template <class T>
class AtomGradient {
 public:
  AtomGradient(T* result, int64_t size, int threads)
      : result_(result),
        size_(size),
        threads_(threads),
        sums_(result ? new Sum[size * threads]() : nullptr) {}

  // The calling thread's sums, or null if the gradient is not wanted.
  Vec<T>* mine() const { return result_ ? &sums_[size_ * thread_number()].value : nullptr; }

  void finish() const {
    for (int64_t i = 0; result_ && i < size_; ++i) {
      double sum = 0;
      for (int t = 0; t < threads_; ++t) sum += sum_lanes<T>(sums_[t * size_ + i].value);
      result_[i] = static_cast<T>(sum);
    }
  }

 private:
  struct alignas(kVectorBytes) Sum {
    Vec<T> value;
  };

  T* result_;
  int64_t size_;
  int threads_;
  std::unique_ptr<Sum[]> sums_;
};

}  // namespace dnc::cpu
