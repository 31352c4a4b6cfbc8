// One grouped matrix product for all experts, with the tensor-core instructions that every GPU from
// Ampere on has. A block multiplies one run of an expert's tokens by some rows of its weights.
#pragma once

#include "ampere.cuh"
#include "experts_sort.cuh"

namespace kernsmith {
namespace experts_mma {

using namespace ampere;
using experts_sort::Run;

// Each warp takes 64 rows of weights, and up to `Tiles` times 16 tokens.
template <int TokenWarps, int WeightWarps, int Tiles, int Depth, int Stages, int Blocks>
struct Layout {
  static constexpr int kTokenWarps = TokenWarps, kTiles = Tiles, kDepth = Depth, kStages = Stages;
  static constexpr int kThreads = TokenWarps * WeightWarps * 32, kResidentBlocks = Blocks;
  static constexpr int kTokens = TokenWarps * Tiles * 16, kWeights = WeightWarps * 64;
  static constexpr int kChunks = Depth / 8, kRowsAtOnce = kThreads / kChunks;
  static constexpr int kStageBytes = (kTokens + kWeights) * Depth * 2;
  static constexpr int kSharedBytes = Stages * kStageBytes;
  static_assert(kSharedBytes <= 99 << 10, "8.6, 8.9 and 12.x have no more shared memory");

  // Where a row's 16-byte chunk lies in a stage. Eight rows of one chunk meet no bank twice.
  static __device__ uint32_t offset(uint32_t row, uint32_t chunk) {
    return (row * kChunks + (chunk ^ row / (8 / kChunks) % kChunks)) * 16;
  }
};
// With few tokens for each expert, memory is the limit, and small blocks keep it busiest.
using Narrow = Layout<2, 2, 2, 64, 4, 2>;
using Wide = Layout<2, 4, 4, 32, 4, 1>;

constexpr int kRunsTogether = 8;  // Neighbouring blocks share weights and tokens, which meet in L2.

#if KERNSMITH_AMPERE

// Copies this block's tokens and weights into shared memory, one stage at a time.
template <class L>
struct Loader {
  static constexpr int kTokenPasses = L::kTokens / L::kRowsAtOnce;
  static constexpr int kPasses = kTokenPasses + L::kWeights / L::kRowsAtOnce;
  const uint16_t* rows[kPasses];
  int left;  // Of the depth, from this thread's next chunk on.

  __device__ Loader(const Product& p, const Run& run, int first_feature) {
    const int column = threadIdx.x % L::kChunks * 8;
    left = p.depth - column;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * L::kRowsAtOnce + threadIdx.x / L::kChunks;
      if (pass < kTokenPasses) {  // A row past the run repeats its last, and is never stored.
        const int sorted = run.first_row + min(row, run.rows - 1);
        rows[pass] = p.in + int64_t(p.gather ? p.gather[sorted] : sorted) * p.depth + column;
        continue;
      }
      // This order gives each thread eight neighbouring features of each half of its warp's rows.
      const int at = row - L::kTokens, half = at / 32 % 2;
      const int within = at % 8 / 2 * 8 + at % 32 / 8 * 2 + at % 2;
      const int feature = first_feature + (p.gated ? at / 64 : at / 32) * 32 + within;
      const int64_t matrix = p.gated ? run.expert * int64_t(2) + half : run.expert;
      rows[pass] =
          p.weights + (matrix * p.features + min(feature, p.features - 1)) * p.depth + column;
    }
  }

  // Past the depth it writes zeros, and reads nothing.
  template <int Tokens>
  __device__ void next(uint32_t stage) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass >= kTokenPasses || pass * L::kRowsAtOnce < Tokens) {
        const int row = pass * L::kRowsAtOnce + threadIdx.x / L::kChunks;
        copy16(stage + L::offset(row, threadIdx.x % L::kChunks), rows[pass], left > 0 ? 16 : 0);
        rows[pass] += L::kDepth;
      }
    }
    left -= L::kDepth;
    commit_copies();
  }
};

template <class L>
using Sums = float[L::kTiles][8][4];

// A short run multiplies only the tiles that it fills.
template <class T, class L, int Tiles = L::kTiles>
__device__ inline void multiply(const Product& p, const Run& run, int first_feature,
                                uint32_t shared, Sums<L>& sums) {
  if constexpr (Tiles > 1) {
    if (run.rows <= Tiles / 2 * L::kTokenWarps * 16) {
      return multiply<T, L, Tiles / 2>(p, run, first_feature, shared, sums);
    }
  }
  constexpr int kSteps = L::kDepth / 16, kTokens = Tiles * L::kTokenWarps * 16;
  const int lane = threadIdx.x % 32, token_warp = threadIdx.x / 32 % L::kTokenWarps;
  const int weight_warp = threadIdx.x / 32 / L::kTokenWarps;
  Loader<L> loader(p, run, first_feature);
#pragma unroll
  for (int stage = 0; stage < L::kStages - 1; ++stage) {
    loader.template next<kTokens>(shared + stage * L::kStageBytes);
  }

  // While one step multiplies, the next one's operands load into the other set of registers.
  uint32_t tokens[2][Tiles][4], weights[2][4][4];
  const auto fetch = [&](uint32_t stage, int step) {
    const uint32_t a = stage + L::offset(token_warp * 16 + lane % 16, step * 2 + lane / 16);
    const int row = L::kTokens + weight_warp * 64 + lane / 16 * 8 + lane % 8;
    const uint32_t b = stage + L::offset(row, step * 2 + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < Tiles; ++i) {
      load_matrices(tokens[step % 2][i], a + i * L::kTokenWarps * 16 * L::kDepth * 2);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) load_matrices(weights[step % 2][j], b + j * 16 * L::kDepth * 2);
  };
  uint32_t reading = shared, writing = shared + (L::kStages - 1) * L::kStageBytes;
  await_copies<L::kStages - 2>();
  __syncthreads();
  fetch(reading, 0);
#pragma unroll 1
  for (int column = 0; column < p.depth; column += L::kDepth) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps - 1) {
        await_copies<L::kStages - 2>();
        __syncthreads();
        writing = reading;
        reading = reading + L::kStageBytes == shared + L::kSharedBytes ? shared
                                                                       : reading + L::kStageBytes;
      }
      fetch(reading, (step + 1) % kSteps);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (step == 0 && j == 2) loader.template next<kTokens>(writing);
#pragma unroll
        for (int i = 0; i < Tiles; ++i) {
          mma<T>(sums[i][j], tokens[step % 2][i], &weights[step % 2][j / 2][j % 2 * 2]);
        }
      }
    }
  }
  await_copies<0>();
}

template <class T, class L>
__device__ inline void store(const Product& p, const Run& run, int first_feature,
                             const Sums<L>& sums) {
  const int lane = threadIdx.x % 32, token_warp = threadIdx.x / 32 % L::kTokenWarps;
  const int weight_warp = threadIdx.x / 32 / L::kTokenWarps;
#pragma unroll
  for (int i = 0; i < 2 * L::kTiles; ++i) {
    const int row = (i / 2 * L::kTokenWarps + token_warp) * 16 + i % 2 * 8 + lane / 4;
    if (row >= run.rows) return;
    const int feature = first_feature + weight_warp * (p.gated ? 32 : 64) + lane % 4 * 8;
    float halves[2][8];
#pragma unroll
    for (int k = 0; k < 16; ++k) halves[k / 8][k % 8] = sums[i / 2][k / 2][i % 2 * 2 + k % 2];
    if (p.gated) {
#pragma unroll
      for (int k = 0; k < 8; ++k) halves[0][k] = swiglu(halves[0][k], halves[1][k]);
    }
    uint16_t* out = p.out + int64_t(run.first_row + row) * p.features + feature;
    if (feature < p.features) store8(out, narrow8<T>(halves[0]));
    if (!p.gated && feature + 32 < p.features) {
      store8(out + 32, narrow8<T>(halves[1]));
    }
  }
}

#endif

template <class L>
__host__ __device__ int features_of_block(const Product& p) {
  return p.gated ? L::kWeights / 2 : L::kWeights;
}

template <class T, class L>
__global__ void __launch_bounds__(L::kThreads, L::kResidentBlocks)
    tiled_product(Product p, const Run* runs, int count) {
#if KERNSMITH_AMPERE
  extern __shared__ __align__(128) uint8_t stages[];
  const int across = ceil_div(p.features, features_of_block<L>(p));
  const int column = blockIdx.x / kRunsTogether;
  const int index = column / across * kRunsTogether + blockIdx.x % kRunsTogether;
  await_previous_kernel();
  if (index >= count) return;
  const Run run = runs[index];
  if (!run.rows) return;
  const int first_feature = column % across * features_of_block<L>(p);
  Sums<L> sums = {};
  multiply<T, L>(p, run, first_feature, address(stages), sums);
  store<T, L>(p, run, first_feature, sums);
#endif
}

template <class L>
static int64_t blocks(const Product& p, int runs) {
  return int64_t(ceil_div(runs, kRunsTogether)) * kRunsTogether *
         ceil_div(p.features, features_of_block<L>(p));
}

template <class T, class L>
static bool is_ready() {
  return facts_of(tiled_product<T, L>, L::kSharedBytes).ptx_version >= 80;
}

template <class T, class L>
static void start(const Product& p, const Run* runs, int count, cudaStream_t stream) {
  const Shape shape = {dim3(blocks<L>(p, count)), L::kThreads, L::kSharedBytes};
  start_kernel(tiled_product<T, L>, shape, stream, p, runs, count);
}

}  // namespace experts_mma
}  // namespace kernsmith
