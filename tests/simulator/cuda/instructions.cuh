// Models of csrc/cuda/instructions.cuh, which this file hides. instructions.cpp holds their bodies.
#pragma once

#include <bitset>

#include "arguments.h"
#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace sim {

template <class T>
constexpr dnc::DType kOperand = std::is_same_v<T, float>    ? dnc::DType::kFloat32
                                : std::is_same_v<T, __half> ? dnc::DType::kFloat16
                                                            : dnc::DType::kBFloat16;

// The value that a tensor core reads at `bytes`.
inline float operand(dnc::DType type, const void* bytes) {
  uint32_t bits = 0;
  if (type == dnc::DType::kFloat32) {
    std::memcpy(&bits, bytes, 4);
    return __uint_as_float(bits & 0xffffe000);
  }
  std::memcpy(&bits, bytes, 2);
  return type == dnc::DType::kFloat16 ? __half2float({uint16_t(bits)})
                                      : __uint_as_float(bits << 16);
}

// The threads whose cp.async data has not yet been fenced for wgmma.
extern std::bitset<1024> unfenced;

void load_matrices(uint32_t* words, int count, const void* row);
void mma(dnc::DType type, float* c, const uint32_t* a, uint32_t b0, uint32_t b1);

}  // namespace sim

namespace dnc::ptx {

using sim::shared_address;

inline char* dynamic_shared() { return sim::shared_begin; }

inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() { sim::waited = true; }

void copy_async(void* to, const void* from, bool valid);
void wait_for_copies();

template <int N>
void load_matrices(uint32_t (&words)[N], const void* row) {
  sim::load_matrices(words, N, row);
}

inline float round_to_tf32(float value) {
  return isfinite(value) ? __uint_as_float((__float_as_uint(value) + 0x1000) & 0xffffe000) : value;
}

template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  sim::mma(sim::kOperand<T>, c, a, b0, b1);
}

}  // namespace dnc::ptx
