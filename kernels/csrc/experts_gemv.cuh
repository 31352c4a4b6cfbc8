// MoE experts as matrix-vector products spread over the whole GPU. With a token or two, no weight
// is used twice, so this runs at memory speed with no sorting and no tensor cores.
#pragma once

#include "experts_common.cuh"

namespace kernsmith {
namespace experts_gemv {

constexpr int kGroups = 8;
constexpr int kThreads = kGroups * kGroup;
constexpr int kRows = 4;  // Outputs for each block of `down`.

// Pairs vary fastest in the grid, so those that share an expert meet in L2.
template <class T>
__global__ void __launch_bounds__(kThreads) gate_up(Experts args, uint16_t* activations) {
  const int pair = blockIdx.x, index = blockIdx.y * kGroups + threadIdx.x / kGroup;
  await_previous_kernel();
  const int expert = expert_of(args, pair);
  if (expert < 0) return;
  const float value = activation<T>(args, pair / int(args.top_k), expert, index);
  if (threadIdx.x % kGroup == 0) activations[pair * args.inner + index] = T::narrow(value);
}

template <class T>
__global__ void __launch_bounds__(kThreads) down(Experts args, const uint16_t* activations) {
  __shared__ float partial[kGroups][kRows];
  const int inner = args.inner, first_row = blockIdx.y * kRows;
  await_previous_kernel();
  float sums[kRows] = {};
#pragma unroll 2
  for (int at = threadIdx.x * 8; at < int(args.top_k) * inner; at += kThreads * 8) {
    const int64_t pair = blockIdx.x * args.top_k + at / inner;
    const int column = at % inner, expert = expert_of(args, pair);
    if (expert < 0) continue;
    const uint16_t* rows = args.w2 + (expert * args.hidden + first_row) * inner + column;
    float inputs[8];
    widen8<T>(load8(activations + pair * inner + column), inputs);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums[row] += args.weights[pair] * dot8<T>(load8(rows + row * inner), inputs, 0);
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float sum = group_sum(sums[row]);
    if (threadIdx.x % kGroup == 0) partial[threadIdx.x / kGroup][row] = sum;
  }
  __syncthreads();
  if (threadIdx.x < kRows) {
    float sum = 0;
    for (int group = 0; group < kGroups; ++group) sum += partial[group][threadIdx.x];
    args.out[blockIdx.x * args.hidden + first_row + threadIdx.x] = T::narrow(sum);
  }
}

static bool takes(const Experts& args) {
  constexpr int kMaxGridY = 65535;
  return args.inner / kGroups <= kMaxGridY && args.hidden / kRows <= kMaxGridY &&
         args.top_k * args.inner <= INT32_MAX / 2;
}

template <class T>
static void start(const Experts& args, uint16_t* activations, cudaStream_t stream) {
  const dim3 by_pair(args.tokens * args.top_k, args.inner / kGroups);
  const dim3 by_token(args.tokens, args.hidden / kRows);
  start_kernel(gate_up<T>, {by_pair, kThreads}, stream, args, activations);
  start_kernel(down<T>, {by_token, kThreads}, stream, args, activations);
}

}  // namespace experts_gemv
}  // namespace kernsmith
