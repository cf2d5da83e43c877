// Runs a launch's blocks one by one, and a block's threads as fibers.
//
// A warp runs until all its lanes are blocked, so warps drift as far apart as the kernel's barriers
// let them. Blocks, warps and lanes go in a random order. A missing barrier therefore reads stale
// data, or the NaNs that shared memory starts with.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <utility>

#include "arguments.h"
#include "simulator.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace sim {

Card card = {86, 3, 99 * 1024};
int thread;
bool waited;
char *shared_begin, *shared_end;

namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 128 * 1024, kMargin = 16 * 1024;
constexpr char kPoison = -1;  // NaN in every floating-point type

struct Fiber {
  jmp_buf start, resume;
  dim3 index;
  bool created, started, exited;
  const uint64_t* watched;  // the fiber is blocked while this word equals `seen`
  uint64_t seen;
};

struct Warp {
  void* operands[32];
  WarpOperation operation;
  int arrived, alive;
  uint64_t generation;
};

struct Barrier {
  int expected, arrived, votes, result;
  uint64_t generation;
};

Fiber fibers[kMaxThreads];
alignas(4096) char stacks[kMaxThreads][kStackBytes];
alignas(1024) char arena[kMargin + 228 * 1024 + kMargin];
Warp warps[kMaxThreads / 32];
Barrier barriers[16];
int alive;
bool running;
int64_t largest[2];  // the most shared memory that a launch took, and its blocks
jmp_buf scheduler;
void (*kernel_body)(void*);
void* kernel_closure;
std::string failure;
std::minstd_rand generator;
std::map<const void*, size_t> allowed_shared;
std::mutex one_launch;

std::vector<Engine>& engines() {
  static std::vector<Engine> all;
  return all;
}

void release_if_complete(Warp& warp) {
  if (warp.arrived == 0 || warp.arrived < warp.alive) return;
  warp.operation(warp.operands);
  warp.arrived = 0;
  ++warp.generation;
}

void release_if_complete(Barrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected ? barrier.expected : alive)) {
    return;
  }
  barrier = {.result = barrier.votes, .generation = barrier.generation + 1};
}

// A fiber's bottom frame. It never returns, so each block can jump back to its start.
void fiber_main() {
  if (!_setjmp(fibers[thread].start)) _longjmp(scheduler, 1);
  kernel_body(kernel_closure);
  fibers[thread].exited = true;
  Warp& warp = warps[thread / 32];
  warp.operands[thread % 32] = nullptr;
  --warp.alive;
  --alive;
  release_if_complete(warp);
  release_if_complete(barriers[0]);
  _longjmp(scheduler, 1);
}

void create_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = kStackBytes - thread % 64 * 64;  // stacks share no cache set
  makecontext(&context, fiber_main, 0);
  fibers[thread].created = true;
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void enter_fiber() {
  Fiber& fiber = fibers[thread];
  threadIdx = fiber.index;
  running = true;
  if (!_setjmp(scheduler))
    _longjmp(std::exchange(fiber.started, true) ? fiber.resume : fiber.start, 1);
  running = false;
  if (!failure.empty()) fail(std::string(std::move(failure)).c_str());
}

// Runs a warp until all its lanes are blocked. Returns whether any ran.
bool advance(int warp, int threads) {
  for (bool any = false;; any = true) {
    bool ran = false;
    const unsigned flip = random_below(32);
    for (int lane = 0; lane < 32; ++lane) {
      const int index = warp * 32 + (lane ^ flip);
      const Fiber& fiber = fibers[index];
      if (index >= threads || fiber.exited) continue;
      if (fiber.watched && *fiber.watched == fiber.seen) continue;
      thread = index;
      enter_fiber();
      ran = true;
    }
    if (!ran) return any;
  }
}

void start_block(int threads) {
  std::memset(shared_begin - kMargin, kPoison, shared_end - shared_begin + 2 * kMargin);
  std::fill_n(warps, (threads + 31) / 32, Warp{});
  std::fill_n(barriers, 16, Barrier{});
  alive = threads;
  for (thread = 0; thread < threads; ++thread) {
    Fiber& fiber = fibers[thread];
    if (!fiber.created) create_fiber();
    fiber.index = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                   thread / (blockDim.x * blockDim.y)};
    fiber.started = fiber.exited = false;
    fiber.watched = nullptr;
    ++warps[thread / 32].alive;
  }
  for (const Engine& engine : engines()) engine.reset();
}

void run_block(int threads) {
  start_block(threads);
  std::vector<int> order((threads + 31) / 32);
  std::iota(order.begin(), order.end(), 0);
  while (alive > 0) {
    std::shuffle(order.begin(), order.end(), generator);
    bool progress = false;
    for (int warp : order) progress |= advance(warp, threads);
    for (const Engine& engine : engines()) progress = progress || engine.step();
    if (!progress) {
      for (thread = 0; fibers[thread].exited;) ++thread;
      fail("deadlock");
    }
  }
  for (const Engine& engine : engines()) engine.finish();
  static const std::string untouched(kMargin, kPoison);
  expect(!std::memcmp(shared_begin - kMargin, untouched.data(), kMargin) &&
             !std::memcmp(shared_end, untouched.data(), kMargin),
         "a write outside the block's shared memory");
}

}  // namespace

void fail(const char* message) {
  if (running) {
    failure = message;
    _longjmp(scheduler, 1);
  }
  throw std::runtime_error("simulator: " + std::string(message) + " (block " +
                           std::to_string(blockIdx.x) + ", thread " + std::to_string(thread) + ")");
}

uint32_t shared_address(const void* pointer) {
  expect(pointer >= shared_begin && pointer <= shared_end, "not a pointer to shared memory");
  return static_cast<const char*>(pointer) - arena;
}

char* shared_pointer(uint32_t address, size_t bytes) {
  expect(arena + address >= shared_begin && arena + address + bytes <= shared_end,
         "an access outside the block's shared memory");
  return arena + address;
}

void allow_shared_bytes(const void* kernel, int bytes) {
  const std::lock_guard lock(one_launch);
  expect(bytes <= card.shared_bytes, "more shared memory than the card has");
  allowed_shared[kernel] = bytes;
}

void run(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, bool early,
         void (*body)(void*), void* closure) {
  const std::lock_guard lock(one_launch);
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  expect(threads >= 1 && threads <= kMaxThreads && block.z <= 64, "an invalid block size");
  expect(shared_bytes <= std::max<size_t>(48 * 1024, allowed_shared[kernel]),
         "more shared memory than the kernel is allowed");
  if (int64_t(shared_bytes) >= largest[0]) largest[0] = shared_bytes, largest[1] = grid.x;
  gridDim = grid;
  blockDim = block;
  kernel_body = body;
  kernel_closure = closure;
  failure.clear();
  shared_begin = arena + kMargin + 16;  // no better aligned than CUDA promises
  shared_end = shared_begin + shared_bytes;
  std::vector<uint64_t> order(uint64_t{grid.x} * grid.y * grid.z);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (uint64_t i : order) {
    blockIdx = dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
    waited = false;
    run_block(threads);
    expect(waited || !early, "an early kernel ended without waiting for the one before it");
  }
}

void wait_for_change(const uint64_t& word) {
  Fiber& fiber = fibers[thread];
  fiber.watched = &word;
  fiber.seen = word;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

int barrier(int id, int threads, bool predicate) {
  expect(id >= 0 && id < 16 && threads % 32 == 0, "an invalid barrier");
  Barrier& barrier = barriers[id];
  expect(barrier.arrived == 0 || barrier.expected == threads, "a barrier with two thread counts");
  const uint64_t generation = barrier.generation;
  barrier.expected = threads;
  barrier.votes += predicate;
  ++barrier.arrived;
  release_if_complete(barrier);
  if (barrier.generation == generation) wait_for_change(barrier.generation);
  return barrier.result;
}

void warp_collective(void* operands, WarpOperation operation) {
  Warp& warp = warps[thread / 32];
  expect(warp.arrived == 0 || warp.operation == operation,
         "the lanes of a warp are at different warp-wide operations");
  const uint64_t generation = warp.generation;
  warp.operation = operation;
  warp.operands[thread % 32] = operands;
  ++warp.arrived;
  release_if_complete(warp);
  if (warp.generation == generation) wait_for_change(warp.generation);
}

bool add_engine(Engine engine) {
  engines().push_back(engine);
  return true;
}

unsigned random_below(unsigned bound) { return generator() % bound; }

}  // namespace sim

// -fsanitize=alignment calls this. A GPU faults on a misaligned access, where a CPU would not.
struct SourceLocation {
  const char* file;
  uint32_t line;
};
extern "C" void __ubsan_handle_type_mismatch_v1(const SourceLocation* at, void*) {
  static std::string message;
  message = "a misaligned access at " + std::string(at->file) + ":" + std::to_string(at->line);
  sim::fail(message.c_str());
}

DNC_KERNEL(specimen_largest_launch) {
  std::copy_n(sim::largest, 2, args.tensor("out").as<int64_t>());
}

DNC_KERNEL(configure_simulator) {
  sim::largest[0] = 0;
  sim::generator.seed(args.integer("seed") + 1);
  sim::card.capability = args.integer("capability");
  sim::card.multiprocessors = args.integer("multiprocessors");
  sim::card.shared_bytes = args.integer("shared_bytes");
}
