// One grouped matrix product for all experts, on Hopper's tensor cores.
//
// Weights are wgmma's fixed 64-row side and tokens its flexible side, so an expert with three
// tokens wastes as little as one with three hundred. Blocks are persistent. In each, one warpgroup
// loads (weights by the copy engine, tokens gathered row by row) and two multiply.
#pragma once

#include "experts_common.cuh"
#include "hopper.cuh"

namespace kernsmith {
namespace experts_hopper {

using namespace hopper;

constexpr int kThreads = 3 * kWarpgroup;
constexpr int kStages = 4;
constexpr int kDepth = kRowBytes / 2;  // Of one stage.
constexpr int kBoxRows = 128;          // A tile has two boxes: gate and up, or two runs of W2.
constexpr int kStagedTokens = 32;

struct Shared {
  struct Stage {
    uint8_t weights[2][kBoxRows][kRowBytes];
    uint8_t tokens[kMaxColumns][kRowBytes];
  } stages[kStages];
  uint16_t staged[2][kStagedTokens][64 + 8];  // Padded against bank conflicts.
  uint64_t full[kStages], empty[kStages];
};
constexpr int kSharedBytes = sizeof(Shared) + 1024;  // Swizzled tiles start on 1024 bytes.

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// Walks this block's tiles. Neighbouring blocks take the same weights, which then meet in L2.
struct Tiles {
  int expert = 0, first_row, rows, first_feature;
  int ahead = blockIdx.x;  // Tiles from this expert's first one to our next.

  __device__ bool next(const Product& p) {
    const int width = p.gated ? kBoxRows : 2 * kBoxRows, across = ceil_div(p.features, width);
    for (int start = p.starts[expert]; expert < p.experts; ++expert) {
      const int end = p.starts[expert + 1], parts = ceil_div(end - start, kMaxColumns);
      if (ahead < parts * across) {
        const int share = ceil_div(ceil_div(end - start, parts), 16) * 16;
        first_row = start + ahead % parts * share;
        rows = min(share, end - first_row);
        first_feature = ahead / parts * width;
        ahead += gridDim.x;
        return true;
      }
      ahead -= parts * across;
      start = end;
    }
    return false;
  }
};

struct Ring {
  int stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

__device__ inline void load(Shared& shared, const CUtensorMap& weights, const Product& p) {
  constexpr int kRowsAtOnce = kWarpgroup / 8, kPasses = kMaxColumns / kRowsAtOnce;
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  Ring ring;
  for (Tiles tile; tile.next(p);) {
    int sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int at = pass * kRowsAtOnce + row, sorted = tile.first_row + at;
      sources[pass] = at >= tile.rows ? -1 : p.gather ? p.gather[sorted] : sorted;
    }
    const int box = tile.expert * p.features * (p.gated ? 2 : 1) + tile.first_feature;
    const int second_box = box + (p.gated ? p.features : kBoxRows);

    for (int column = 0; column < p.depth; column += kDepth, ring.advance()) {
      Shared::Stage& stage = shared.stages[ring.stage];
      const uint32_t full = address(&shared.full[ring.stage]);
      barrier_wait(address(&shared.empty[ring.stage]), ring.parity ^ 1);
      if (threadIdx.x == 0) {
        barrier_arrive_expecting(full, sizeof(stage.weights));
        copy_box(address(stage.weights[0]), weights, column, box, full);
        copy_box(address(stage.weights[1]), weights, column, second_box, full);
      }
      const bool inside = column + chunk * 8 < p.depth;
      const uint16_t* from = p.in + (inside ? column + chunk * 8 : 0);
      const uint32_t to = address(&stage.tokens[row][(chunk ^ row % 8) * 16]);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (sources[pass] < 0) continue;  // What is left in that row reaches no stored result.
        copy16(to + pass * kRowsAtOnce * kRowBytes, from + int64_t(sources[pass]) * p.depth,
               inside ? 16 : 0);
      }
      barrier_arrive_after_copies(full);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <class T, int Columns>
__device__ inline void multiply(Shared& shared, Ring& ring, int half, int depth,
                                Accumulators (&sums)[2]) {
#pragma unroll 1
  for (int column = 0; column < depth; column += kDepth, ring.advance()) {
    const Shared::Stage& stage = shared.stages[ring.stage];
    const uint64_t tokens = describe(address(stage.tokens));
    barrier_wait(address(&shared.full[ring.stage]), ring.parity);
    fence_async();
    mma_begin();
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const uint64_t weights = describe(address(stage.weights[box][half * 64]));
        mma<T, Columns>(sums[box], weights + 2 * step, tokens + 2 * step, column || step);
      }
    }
    mma_finish();
    pin(sums[0]), pin(sums[1]);
    if (threadIdx.x % 32 == 0) barrier_arrive(address(&shared.empty[ring.stage]));
  }
}

// Results come with features down and tokens across. Shared memory turns them into whole rows.
template <class T>
__device__ inline void store(Shared& shared, int half, const Product& p, const Tiles& tile,
                             int first_feature, const Accumulators& sums) {
  const int thread = threadIdx.x % kWarpgroup, lane = thread % 32;
  const int feature = first_feature + thread % 8 * 8;
  auto& staged = shared.staged[half];
  const uint32_t to = address(&staged[lane / 16 * 8 + lane % 8][thread / 32 * 16 + (lane & 8)]);
#pragma unroll
  for (int first = 0; first < kMaxColumns; first += kStagedTokens) {
    if (first >= tile.rows) break;
#pragma unroll
    for (int token = 0; token < kStagedTokens; token += 16) {
      const float* d = sums + (first + token) / 2;
      store_transposed(to + token * sizeof(staged[0]), {T::pack(d[0], d[1]), T::pack(d[2], d[3]),
                                                        T::pack(d[4], d[5]), T::pack(d[6], d[7])});
    }
    sync_warpgroup(1 + half);
#pragma unroll
    for (int token = thread / 8, i = 0; i < kStagedTokens / 16; ++i, token += 16) {
      if (first + token < tile.rows && feature < p.features) {
        uint16_t* out = p.out + int64_t(tile.first_row + first + token) * p.features + feature;
        store8(out, load8(&staged[token][thread % 8 * 8]));
      }
    }
    sync_warpgroup(1 + half);
  }
}

// `half` says which 64 rows of each box this warpgroup takes.
template <class T>
__device__ inline void compute(Shared& shared, int half, const Product& p) {
  Accumulators sums[2] = {};
  Ring ring;
  for (Tiles tile; tile.next(p);) {
    if (tile.rows <= 16) multiply<T, 16>(shared, ring, half, p.depth, sums);
    else if (tile.rows <= 32) multiply<T, 32>(shared, ring, half, p.depth, sums);
    else if (tile.rows <= 64) multiply<T, 64>(shared, ring, half, p.depth, sums);
    else if (tile.rows <= 96) multiply<T, 96>(shared, ring, half, p.depth, sums);
    else if (tile.rows <= 128) multiply<T, 128>(shared, ring, half, p.depth, sums);
    else if (tile.rows <= 144) multiply<T, 144>(shared, ring, half, p.depth, sums);
    else multiply<T, 160>(shared, ring, half, p.depth, sums);

    const int feature = tile.first_feature + half * 64;
    if (p.gated) {
#pragma unroll
      for (int i = 0; i < kMaxColumns / 2; ++i) sums[0][i] = swiglu(sums[0][i], sums[1][i]);
    }
    store<T>(shared, half, p, tile, feature, sums[0]);
    if (!p.gated) store<T>(shared, half, p, tile, feature + kBoxRows, sums[1]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_product(const __grid_constant__ CUtensorMap weights, Product p) {
  extern __shared__ uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory + -address(memory) % 1024);
  if (threadIdx.x < kStages) {
    barrier_init(address(&shared.full[threadIdx.x]), kWarpgroup + 1);    // Gathers, and the boxes.
    barrier_init(address(&shared.empty[threadIdx.x]), 2 * kWarpgroup / 32);  // Multiplying warps.
    fence_async();
  }
  __syncthreads();
  await_previous_kernel();
  const int warpgroup = __shfl_sync(0xffffffffu, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    load(shared, weights, p);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    compute<T>(shared, warpgroup - 1, p);
  }
}

#else

// Only 9.0a has these instructions. This bound is how is_ready() tells the two apart.
template <class T>
__global__ void __launch_bounds__(1)
    grouped_product(const __grid_constant__ CUtensorMap, Product) {}

#endif

// Whether the code loaded for the current device is the real kernel.
template <class T>
static bool is_ready() {
  return facts_of(grouped_product<T>, kSharedBytes).max_threads == kThreads;
}

template <class T>
static void start(const CUtensorMap& weights, const Product& product, cudaStream_t stream) {
  const int multiprocessors = facts_of(grouped_product<T>, kSharedBytes).multiprocessors;
  start_kernel(grouped_product<T>, {dim3(multiprocessors), kThreads, kSharedBytes}, stream, weights,
               product);
}

}  // namespace experts_hopper
}  // namespace kernsmith
