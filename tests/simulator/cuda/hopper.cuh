// Models of csrc/cuda/hopper.cuh, which this file hides. hopper.cpp holds their bodies.
#pragma once

#include "cuda.h"
#include "cuda/instructions.cuh"

namespace sim {

struct Wgmma {
  dnc::DType type;
  int columns;
  bool transposed, accumulate;
  float* d;
  uint64_t a, b;
};

void wgmma(const Wgmma& product);
void wgmma_wait(int pending);
void wgmma_collect();

}  // namespace sim

namespace dnc::ptx {

constexpr bool kHopper = true;

void barrier_init(uint64_t* barrier, int count);
void barrier_arrive(uint64_t* barrier, int count = 1);
void barrier_arrive_expecting(uint64_t* barrier, int bytes);
void barrier_wait(uint64_t* barrier, int parity);
void fence_async_proxy();
void copy_bulk(void* to, const void* from, int bytes, uint64_t* barrier);
void copy_box(void* to, const CUtensorMap* map, int4 corner, uint64_t* barrier);
void wgmma_fence();
void wgmma_commit();

template <int kCount>
void shrink_registers() {}
template <int kCount>
void grow_registers() {}

template <int kPending>
void wgmma_wait() {
  sim::wgmma_wait(kPending);
}

template <int N>
void wgmma_collect(float (&)[N]) {
  sim::wgmma_collect();
}

template <class T, int N>
void wgmma(float* d, uint64_t a, uint64_t b, bool accumulate) {
  sim::wgmma({sim::kOperand<T>, N, false, accumulate, d, a, b});
}

template <class T, int N>
void wgmma_transposed(float* d, uint64_t a, uint64_t b, bool accumulate) {
  static_assert(sizeof(T) == 2);
  sim::wgmma({sim::kOperand<T>, N, true, accumulate, d, a, b});
}

}  // namespace dnc::ptx
