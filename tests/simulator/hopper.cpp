// mbarriers, TMA and wgmma. The operand layouts are those of CUTLASS's mma_traits_sm90_gmma.hpp.
//
// Everything asynchronous happens as late as it may. A copy fills its destination with NaNs at once
// and lands only when no thread can go on; a product reads its operands only when it is waited for.
#include "cuda/hopper.cuh"

#include <algorithm>

namespace sim {
namespace {

struct Mbarrier {
  int32_t bytes : 31;
  uint32_t parity : 1;
  int16_t missing, count;
};
static_assert(sizeof(Mbarrier) == 8);

Mbarrier& mbarrier(uint64_t* word) {
  auto& barrier = *reinterpret_cast<Mbarrier*>(shared_pointer(shared_address(word), 8));
  expect(barrier.count > 0, "an mbarrier that was not initialised");
  return barrier;
}

void update(uint64_t* word, int arrivals, int bytes) {
  Mbarrier& barrier = mbarrier(word);
  barrier.missing -= arrivals;
  barrier.bytes += bytes;
  expect(barrier.missing >= 0, "more arrivals than an mbarrier's phase takes");
  expect(abs(barrier.bytes) < 1 << 20, "more bytes than an mbarrier can count");
  if (barrier.missing == 0 && barrier.bytes == 0) {
    barrier.parity ^= 1;
    barrier.missing = barrier.count;
  }
}

uint32_t swizzle(uint32_t address) { return address ^ (address >> 3 & 0x70); }

struct Transfer {
  char* to;
  std::vector<char> bytes;
  uint64_t* barrier;
};
std::vector<Transfer> transfers;

char* start_transfer(void* to, int bytes, uint64_t* barrier) {
  std::memset(shared_pointer(shared_address(to), bytes), -1, bytes);
  transfers.push_back({static_cast<char*>(to), std::vector<char>(bytes), barrier});
  return transfers.back().bytes.data();
}

bool land_one_transfer() {
  if (transfers.empty()) return false;
  const auto transfer = transfers.begin() + random_below(transfers.size());
  std::copy(transfer->bytes.begin(), transfer->bytes.end(), transfer->to);
  update(transfer->barrier, 0, -int(transfer->bytes.size()));
  transfers.erase(transfer);
  return true;
}

// One thread's products, each with the number of its batch.
struct Queue {
  std::vector<std::pair<int, Wgmma>> products;
  int committed;
  bool fenced;
};
Queue queues[1024];

void reset() {
  transfers.clear();
  std::fill_n(queues, blockDim.x, Queue{});
}

void finish() {
  expect(transfers.empty(), "the block ended with a copy in flight");
  for (unsigned i = 0; i < blockDim.x; ++i)
    expect(queues[i].products.empty(), "the block ended with a product in flight");
}

const bool registered = add_engine({reset, land_one_transfer, finish});

// Element k of an operand's row.
float element(const Wgmma& product, uint64_t descriptor, int row, int k) {
  const uint32_t start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  const uint32_t stride = (descriptor >> 32 & 0x3fff) * 16;
  const int size = product.type == dnc::DType::kFloat32 ? 4 : 2, byte = k * size;
  uint32_t address;
  if (descriptor >> 46 == 0 && !product.transposed) {
    address = start + row / 8 * stride + row % 8 * 16 + byte / 16 * leading + byte % 16;
  } else if (descriptor >> 46 != 1 << 16) {
    fail("a descriptor's layout is not simulated");
  } else if (product.transposed) {
    address = swizzle(start + row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128);
  } else {
    address = swizzle(start + row / 8 * stride + row % 8 * 128 + byte);
  }
  return operand(product.type, shared_pointer(address, size));
}

// A warp's 16 rows of its oldest product.
void complete_oldest(Queue* lanes, int warp) {
  const Wgmma product = lanes[0].products.front().second;
  const int depth = product.type == dnc::DType::kFloat32 ? 8 : 16;
  float a[16][16], b[16];
  for (int i = 0; i < 16 * depth; ++i)
    a[i / depth][i % depth] = element(product, product.a, 16 * warp + i / depth, i % depth);
  for (int column = 0; column < product.columns; ++column) {
    for (int k = 0; k < depth; ++k) b[k] = element(product, product.b, column, k);
    for (int row = 0; row < 16; ++row) {
      float* d = lanes[row % 8 * 4 + column % 8 / 2].products.front().second.d;
      float& sum = d[column / 8 * 4 + row / 8 * 2 + column % 2];
      float total = product.accumulate ? sum : 0;
      for (int k = 0; k < depth; ++k) total += a[row][k] * b[k];
      sum = total;
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    auto& products = lanes[lane].products;
    expect(products.front().second.a == product.a && products.front().second.b == product.b,
           "the lanes of a warp gave wgmma different descriptors");
    products.erase(products.begin());
  }
}

}  // namespace

void wgmma(const Wgmma& product) {
  expect(card.capability == 90, "wgmma on a card that has none");
  expect(queues[thread].fenced, "wgmma without a fence after ordinary code had its sums");
  expect(unfenced.none(), "wgmma while cp.async data lacks a proxy fence");
  queues[thread].products.push_back({queues[thread].committed, product});
}

void wgmma_wait(int pending) {
  warp_collective(&pending, [](void* const* lanes) {
    expect(std::count(lanes, lanes + 32, nullptr) == 0, "wgmma needs the whole warp");
    Queue* warp = queues + thread / 32 * 32;
    const int first_pending = warp->committed - *static_cast<int*>(lanes[0]);
    while (!warp->products.empty() && warp->products.front().first < first_pending) {
      complete_oldest(warp, thread / 32 % 4);
    }
  });
}

void wgmma_collect() {
  expect(queues[thread].products.empty(), "the sums of a product in flight were used");
  queues[thread].fenced = false;
}

}  // namespace sim

namespace dnc::ptx {

void barrier_init(uint64_t* barrier, int count) {
  *reinterpret_cast<sim::Mbarrier*>(barrier) = {0, 0, int16_t(count), int16_t(count)};
}

void barrier_arrive(uint64_t* barrier, int count) { sim::update(barrier, count, 0); }
void barrier_arrive_expecting(uint64_t* barrier, int bytes) { sim::update(barrier, 1, bytes); }

void barrier_wait(uint64_t* barrier, int parity) {
  while (sim::mbarrier(barrier).parity == parity) sim::wait_for_change(*barrier);
}

void fence_async_proxy() { sim::unfenced.reset(sim::thread); }

void copy_bulk(void* to, const void* from, int bytes, uint64_t* barrier) {
  sim::expect((sim::shared_address(to) | uintptr_t(from) | bytes) % 16 == 0,
              "a misaligned bulk copy");
  std::memcpy(sim::start_transfer(to, bytes, barrier), from, bytes);
}

void copy_box(void* to, const CUtensorMap* map, int4 corner, uint64_t* barrier) {
  sim::expect(sim::shared_address(to) % 1024 == 0,
              "a swizzled box must start at a multiple of 1024");
  const int count = map->box[0] * map->box[1] * map->box[2] * map->box[3], size = map->strides[0];
  char* bytes = sim::start_transfer(to, count * size, barrier);
  const int first[] = {corner.x, corner.y, corner.z, corner.w};
  for (int i = 0; i < count; i += 16 / size) {
    int64_t offset = 0;
    bool inside = true;
    for (int axis = 0, rest = i; axis < 4; rest /= map->box[axis++]) {
      const int64_t index = first[axis] + rest % int(map->box[axis]);
      inside &= index >= 0 && index < int64_t(map->sizes[axis]);
      offset += index * map->strides[axis];
    }
    if (!inside) continue;
    char* unit = bytes + sim::swizzle(i * size);
    std::memcpy(unit, map->data + offset, 16);
    for (int word = 0; size == 4 && word < 4; ++word) {  // to TF32, ties to even
      uint32_t& bits = reinterpret_cast<uint32_t*>(unit)[word];
      if (isfinite(__uint_as_float(bits))) bits = (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
    }
  }
}

void wgmma_fence() { sim::queues[sim::thread].fenced = true; }
void wgmma_commit() { ++sim::queues[sim::thread].committed; }

}  // namespace dnc::ptx

// Enforces the rules in cuda.h. Only boxes with four axes and 128-byte rows are simulated.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  const uint64_t size = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 ? 4 : 2;
  bool valid =
      rank == 4 && uintptr_t(data) % 16 == 0 && box[0] * size == 128 && sizes[0] * size % 16 == 0;
  map->data = static_cast<const char*>(data);
  for (int axis = 0; valid && axis < 4; ++axis) {
    map->sizes[axis] = sizes[axis];
    map->strides[axis] = axis ? strides[axis - 1] : size;
    map->box[axis] = box[axis];
    valid = sizes[axis] >= 1 && sizes[axis] <= 1ull << 32 && box[axis] >= 1 && box[axis] <= 256 &&
            steps[axis] == 1 &&
            (axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40));
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
