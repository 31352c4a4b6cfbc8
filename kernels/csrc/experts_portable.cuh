// MoE experts for any GPU: one block takes one token through all its experts. It is slow, but it
// needs no scratch memory, which CoreX can't allocate without waiting for the GPU.
#pragma once

#include "experts_common.cuh"

namespace kernsmith {
namespace experts_portable {

constexpr int kGroups = 8;  // Divides H and I, so that all groups loop equally often.
constexpr int kThreads = kGroups * kGroup;
constexpr int kOutputs = 8192;      // Summed by one block.
constexpr int kActivations = 2048;  // Held at a time.

template <class T>
__global__ void __launch_bounds__(kThreads) whole_token(Experts args) {
  __shared__ float sums[kOutputs], activations[kActivations];
  const int lane = threadIdx.x % kGroup, group = threadIdx.x / kGroup;
  const int64_t token = blockIdx.x;
  const int first_output = blockIdx.y * kOutputs;
  const int outputs = min(kOutputs, int(args.hidden) - first_output);
  for (int h = threadIdx.x; h < outputs; h += kThreads) sums[h] = 0;
  await_previous_kernel();

  for (int64_t pair = token * args.top_k; pair < (token + 1) * args.top_k; ++pair) {
    const int expert = expert_of(args, pair);
    if (expert < 0) continue;
    for (int first = 0; first < args.inner; first += kActivations) {
      const int count = min(kActivations, int(args.inner) - first);
      for (int i = group; i < count; i += kGroups) {
        const float value = activation<T>(args, token, expert, first + i);
        if (lane == 0) activations[i] = value;
      }
      __syncthreads();
      for (int h = group; h < outputs; h += kGroups) {
        const uint16_t* row = args.w2 + (expert * args.hidden + first_output + h) * args.inner;
        float sum = 0;
        for (int i = lane * 8; i < count; i += kGroup * 8) {
          const auto& inputs = reinterpret_cast<const float(&)[8]>(activations[i]);
          sum = dot8<T>(load8(row + first + i), inputs, sum);
        }
        sum = group_sum(sum);
        if (lane == 0) sums[h] += args.weights[pair] * sum;
      }
      __syncthreads();
    }
  }
  for (int h = threadIdx.x; h < outputs; h += kThreads) {
    args.out[token * args.hidden + first_output + h] = T::narrow(sums[h]);
  }
}

template <class T>
static void start(const Experts& args, cudaStream_t stream) {
  const dim3 blocks(args.tokens, ceil_div(args.hidden, kOutputs));
  start_kernel(whole_token<T>, {blocks, kThreads}, stream, args);
}

}  // namespace experts_portable
}  // namespace kernsmith
