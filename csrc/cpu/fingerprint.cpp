// A 64-bit hash of a tensor's bits at the speed of memory. It tells whether a weight was written.
#include <vector>

#include "arguments.h"
#include "parallel.h"
#include "simd.h"

namespace dnc::cpu {
namespace {

constexpr int64_t kChunk = 1 << 15;  // words in a task
constexpr int kChains = 4, kStep = kLanes<uint32_t>;

// Each step is one-to-one in the state and in the word, so a change to one word always shows.
uint64_t mix(uint64_t state, uint64_t word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15;
  return state ^ state >> 29;
}

uint64_t hash(const uint32_t* words, int64_t count) {
  Vec<uint32_t> states[kChains] = {};
  int64_t at = 0;
  for (; at + kChains * kStep <= count; at += kChains * kStep) {
    DNC_UNROLL for (int i = 0; i < kChains; ++i) {
      states[i] = (states[i] ^ load(words + at + i * kStep)) * 0x9e3779b1;
      states[i] ^= states[i] >> 15;
    }
  }
  uint64_t state = 0;
  for (int i = 0; i < kChains * kStep; ++i) state = mix(state, states[i / kStep][i % kStep]);
  for (; at < count; ++at) state = mix(state, words[at]);
  return state;
}

DNC_KERNEL(fingerprint) {
  const Tensor& values = args.tensor("values");
  const auto* words = reinterpret_cast<const uint32_t*>(values.as<float>());
  const int64_t count = values.size(0);
  std::vector<uint64_t> hashes(ceil_div(count, kChunk));
  parallel_for(hashes.size(), args.threads, [&](int64_t task, int) {
    hashes[task] = hash(words + task * kChunk, std::min(kChunk, count - task * kChunk));
  });
  uint64_t state = count;
  for (const uint64_t part : hashes) state = mix(state, part);
  *args.tensor("result").as<int64_t>() = state;
}

}  // namespace
}  // namespace dnc::cpu
