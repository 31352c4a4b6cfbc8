// QK-norm and RoPE at memory speed. A lane holds 16 bytes of each of four heads of one token, so
// four loads are in flight and the weights and angles are read once for all four.
#pragma once

#include "platform.cuh"

namespace kernsmith {
namespace rope_vector {

constexpr int kThreads = 128;
constexpr int kHeads = 4;

__device__ inline float4 cos_sin_at(const QkNormRope& args, int64_t index) {
  if (args.cos_sin_dtype == kFp32) return static_cast<const float4*>(args.cos_sin)[index / 4];
  const ushort4 bits = static_cast<const ushort4*>(args.cos_sin)[index / 4];
  const auto widen = [&](uint16_t one) {
    return args.cos_sin_dtype == kFp16 ? Fp16::widen(one) : Bf16::widen(one);
  };
  return {widen(bits.x), widen(bits.y), widen(bits.z), widen(bits.w)};
}

// The cosines or the sines for eight neighbouring values. Interleaved pairs share theirs.
__device__ inline void load_angles(const QkNormRope& args, int64_t index, float (&out)[8]) {
  float4 low = cos_sin_at(args, index), high;
  if (args.interleaved) {
    high = {low.z, low.z, low.w, low.w};
    low = {low.x, low.x, low.y, low.y};
  } else {
    high = cos_sin_at(args, index + 4);
  }
  out[0] = low.x, out[1] = low.y, out[2] = low.z, out[3] = low.w;
  out[4] = high.x, out[5] = high.y, out[6] = high.z, out[7] = high.w;
}

__host__ __device__ inline int groups_per_token(const QkNormRope& args) {
  return ceil_div(args.q_heads, kHeads) + ceil_div(args.k_heads, kHeads);
}

template <class T>
__global__ void __launch_bounds__(kThreads) norm_and_rotate(QkNormRope args) {
  const int lanes = args.head_dim / 8, lane = threadIdx.x & (lanes - 1), column = lane * 8;
  const uint32_t group = (blockIdx.x * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  const uint32_t per_token = groups_per_token(args), token = group / per_token;
  const int q_groups = ceil_div(args.q_heads, kHeads), within = group - token * per_token;
  const bool is_q = within < q_groups;
  const int head = is_q ? within * kHeads : args.q_heads + (within - q_groups) * kHeads;
  int heads = token < args.tokens ? args.q_heads + (is_q ? 0 : args.k_heads) - head : 0;
  uint16_t* values = args.qkv + token * args.row_stride + head * args.head_dim + column;

  const int64_t position = heads ? args.position_ids[token] : -1;
  uint4 packed[kHeads] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h < heads) packed[h] = load8(values + h * args.head_dim);
  }
  float weight[8], cosine[8] = {}, sine[8] = {};
  widen8<T>(load8((is_q ? args.q_weight : args.k_weight) + column), weight);
  if (position < 0 || position >= args.positions) heads = 0;

  const int half = args.rotary / 2;
  const bool rotates = column < args.rotary && heads > 0, in_first_half = column < half;
  const int partner_lane = lane + (in_first_half ? half : -half) / 8;
  if (rotates) {
    const int angle = args.interleaved ? column / 2 : in_first_half ? column : column - half;
    load_angles(args, position * args.rotary + angle, cosine);
    load_angles(args, position * args.rotary + angle + half, sine);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (args.interleaved ? i % 2 == 0 : in_first_half) sine[i] = -sine[i];
    }
  }

  const float inverse_size = 1.0f / args.head_dim;
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    float x[8], result[8], squares = 0;
    widen8<T>(packed[h], x);
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += x[i] * x[i];
    const float scale = rsqrtf(group_sum(squares, lanes) * inverse_size + args.eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] *= scale * weight[i];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float across = __shfl_sync(0xffffffffu, x[i], partner_lane, lanes);
      const float partner = args.interleaved ? x[i ^ 1] : across;
      result[i] = rotates ? x[i] * cosine[i] + partner * sine[i] : x[i];
    }
    if (h < heads) store8<T>(values + h * args.head_dim, result);
  }
}

static int64_t threads(const QkNormRope& args) {
  return args.tokens * groups_per_token(args) * (args.head_dim / 8);
}

static bool takes(const QkNormRope& args) {
  return args.rotary % 16 == 0 && args.row_stride % 8 == 0 && threads(args) <= INT32_MAX &&
         is_aligned(args.qkv) && is_aligned(args.q_weight) && is_aligned(args.k_weight) &&
         is_aligned(args.cos_sin);
}

template <class T>
static void start(const QkNormRope& args, cudaStream_t stream) {
  norm_and_rotate<T><<<ceil_div(threads(args), kThreads), kThreads, 0, stream>>>(args);
}

}  // namespace rope_vector
}  // namespace kernsmith
