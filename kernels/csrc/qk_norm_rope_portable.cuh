// QK-norm and RoPE for any GPU, rotary size and alignment: one group of lanes for each head.
#pragma once

#include "launch.cuh"

namespace kernsmith {
namespace rope_portable {

constexpr int kHeadsPerBlock = 4;
constexpr int kMaxHeadDim = 256;

__device__ inline float cos_sin_at(const QkNormRope& args, int64_t index) {
  if (args.cos_sin_dtype == kFp32) return static_cast<const float*>(args.cos_sin)[index];
  const uint16_t bits = static_cast<const uint16_t*>(args.cos_sin)[index];
  return args.cos_sin_dtype == kFp16 ? Fp16::widen(bits) : Bf16::widen(bits);
}

template <class T>
__global__ void __launch_bounds__(kHeadsPerBlock* kGroup) norm_and_rotate(QkNormRope args) {
  __shared__ float weighted[kHeadsPerBlock][kMaxHeadDim];
  await_previous_kernel();
  const int lane = threadIdx.x % kGroup, group = threadIdx.x / kGroup;
  const int head = blockIdx.y * kHeadsPerBlock + group, half = args.rotary / 2;
  const int64_t position = args.position_ids[blockIdx.x];
  const bool is_real =
      head < args.q_heads + args.k_heads && position >= 0 && position < args.positions;
  const int size = is_real ? args.head_dim : 0;
  uint16_t* values = args.qkv + blockIdx.x * args.row_stride + head * args.head_dim;
  const uint16_t* weight = head < args.q_heads ? args.q_weight : args.k_weight;

  float squares = 0;
#pragma unroll 1
  for (int i = lane; i < size; i += kGroup) {
    const float value = T::widen(values[i]);
    squares += value * value;
    weighted[group][i] = value * T::widen(weight[i]);
  }
  __syncthreads();
  const float scale = rsqrtf(group_sum(squares) / args.head_dim + args.eps);

#pragma unroll 1
  for (int i = lane; i < size; i += kGroup) {
    float result = weighted[group][i];
    if (i < args.rotary) {
      const bool is_first = args.interleaved ? i % 2 == 0 : i < half;
      const int distance = args.interleaved ? 1 : half;
      const int64_t angle = position * args.rotary + (args.interleaved ? i / 2 : i % half);
      const float partner =
          is_first ? -weighted[group][i + distance] : weighted[group][i - distance];
      result = result * cos_sin_at(args, angle) + partner * cos_sin_at(args, angle + half);
    }
    values[i] = T::narrow(result * scale);
  }
}

template <class T>
static void start(const QkNormRope& args, cudaStream_t stream) {
  const dim3 blocks(args.tokens, ceil_div(args.q_heads + args.k_heads, kHeadsPerBlock));
  start_kernel(norm_and_rotate<T>, {blocks, kHeadsPerBlock * kGroup}, stream, args);
}

}  // namespace rope_portable
}  // namespace kernsmith
