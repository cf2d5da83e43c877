// The simulator's core, on which the models of CUDA's functions and instructions are built.
#pragma once

#include <cstddef>
#include <cstdint>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace sim {

struct Card {
  int capability, multiprocessors, shared_bytes;
};

extern Card card;
extern int thread;   // the running thread's index in its block
extern bool waited;  // whether the block has waited for the kernel before it
extern char *shared_begin, *shared_end;

// Ends the launch, which then raises `message` with the block's and the thread's index.
[[noreturn]] void fail(const char* message);

inline void expect(bool condition, const char* message) {
  if (!condition) fail(message);
}

// A shared-memory address, as PTX has them, and back. `bytes` from there must be the block's.
uint32_t shared_address(const void* pointer);
char* shared_pointer(uint32_t address, size_t bytes);

void allow_shared_bytes(const void* kernel, int bytes);
void run(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, bool early,
         void (*body)(void*), void* closure);

// Lets other threads run until `word` changes.
void wait_for_change(const uint64_t& word);

// Barrier `id` of 16, for `threads` threads, or for all that have not exited if that is 0.
// Returns how many of them passed a true `predicate`.
int barrier(int id, int threads, bool predicate = false);

// Each lane of a warp hands in its operands, and `operation` runs once, on all of them. A lane that
// has exited is null.
using WarpOperation = void (*)(void* const* lanes);
void warp_collective(void* operands, WarpOperation operation);

// An asynchronous unit. `step` completes one pending operation, if there is one, and is called only
// when no thread can go on without it. `reset` starts a block, `finish` ends it.
struct Engine {
  void (*reset)();
  bool (*step)();
  void (*finish)();
};
bool add_engine(Engine engine);

// A number below `bound`, from the stream that also orders the threads.
unsigned random_below(unsigned bound);

}  // namespace sim
