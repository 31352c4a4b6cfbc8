// QK-norm and RoPE at memory speed. A lane holds two 16-byte runs of a head, chosen so that both
// values of each rotated pair are its own. It takes two heads, which share weights and angles.
#pragma once

#include "launch.cuh"

namespace kernsmith {
namespace rope_vector {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 7;  // With the registers of eight, fp16 spills.
constexpr int kHeads = 2;
constexpr int kTokensAhead = 2048;
constexpr int kShortBatchBlocks = 16;  // With many more, prefetches of one address queue up.

struct Runs {
  uint4 a, b;
};

// Interleaved pairs are neighbours. This moves the first of each to `a`, and the second to `b`.
__device__ inline Runs separate(Runs r) {
  const auto low = [](uint32_t x, uint32_t y) { return __byte_perm(x, y, 0x5410); };
  const auto high = [](uint32_t x, uint32_t y) { return __byte_perm(x, y, 0x7632); };
  return {{low(r.a.x, r.b.x), low(r.a.y, r.b.y), low(r.a.z, r.b.z), low(r.a.w, r.b.w)},
          {high(r.a.x, r.b.x), high(r.a.y, r.b.y), high(r.a.z, r.b.z), high(r.a.w, r.b.w)}};
}

// Four values from each of two places in the cache, in the order of the pairs in a Runs.
__device__ inline void load_angles(const QkNormRope& args, int64_t first, int64_t second,
                                   float (&angles)[8]) {
  if (args.cos_sin_dtype == kFp32) {
    const float4 x = static_cast<const float4*>(args.cos_sin)[first];
    const float4 y = static_cast<const float4*>(args.cos_sin)[second];
    angles[0] = x.x, angles[1] = x.y, angles[2] = x.z, angles[3] = x.w;
    angles[4] = y.x, angles[5] = y.y, angles[6] = y.z, angles[7] = y.w;
    return;
  }
  const uint2 x = static_cast<const uint2*>(args.cos_sin)[first];
  const uint2 y = static_cast<const uint2*>(args.cos_sin)[second];
  const uint4 packed = {x.x, x.y, y.x, y.y};
  args.cos_sin_dtype == kFp16 ? widen8<Fp16>(packed, angles) : widen8<Bf16>(packed, angles);
}

__device__ inline void prefetch(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

// A short batch spends its time on two trips to memory, for the position and then for its angles.
// This makes both while the previous kernel ends. The position may not be final yet, so it is read
// past L1, and serves only as a hint.
__device__ inline void prefetch_angles(const QkNormRope& args, uint32_t token, int column) {
  const int64_t position = __ldcg(args.position_ids + token);
  if (position < 0 || position >= args.positions || column >= args.rotary) return;
  const int bytes = args.cos_sin_dtype == kFp32 ? 4 : 2;
  prefetch(static_cast<const char*>(args.cos_sin) + (position * args.rotary + column) * bytes);
}

__host__ __device__ inline uint32_t groups_of(uint32_t heads) { return ceil_div(heads, kHeads); }

template <class T, bool Interleaved>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) norm_and_rotate(QkNormRope args) {
  const int lanes = args.head_dim / 16, lane = threadIdx.x & (lanes - 1);
  const uint32_t group = (blockIdx.x * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  const uint32_t q_groups = groups_of(args.q_heads), per_token = q_groups + groups_of(args.k_heads);
  const uint32_t token = group / per_token, within = group - token * per_token;
  const bool is_q = within < q_groups;
  const int head = is_q ? within * kHeads : args.q_heads + (within - q_groups) * kHeads;
  int heads = token < args.tokens ? args.q_heads + (is_q ? 0 : args.k_heads) - head : 0;
  uint16_t* values = args.qkv + token * args.row_stride + head * args.head_dim;

  const int half = args.rotary / 2;
  const bool rotates = lane * 8 < half;
  const int a = lane * 8 + (rotates ? 0 : half);
  const int b = a + (rotates ? half : args.head_dim / 2 - half);
  const auto load = [&](const uint16_t* from) { return Runs{load8(from + a), load8(from + b)}; };

  const uint16_t* weights = is_q ? args.q_weight : args.k_weight;
  if (gridDim.x <= kShortBatchBlocks && heads) {
    for (int h = 0; h < min(heads, kHeads); ++h) prefetch(values + h * args.head_dim + lane * 16);
    prefetch(weights + lane * 16);
    prefetch_angles(args, token, lane * 16);
  }
  await_previous_kernel();
  const int64_t position = heads ? args.position_ids[token] : -1;
  Runs runs[kHeads] = {}, weight = load(weights);
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h < heads) runs[h] = load(values + h * args.head_dim);
  }
  if (token + kTokensAhead < args.tokens && within == 0 && lane == 0) {
    prefetch(args.position_ids + token + kTokensAhead);  // Its angles can't load until it has.
  }
  if (position < 0 || position >= args.positions) heads = 0;

  float cosine[8] = {1, 1, 1, 1, 1, 1, 1, 1}, sine[8] = {}, weight_a[8], weight_b[8];
  if (rotates && heads) {  // These indices count fours.
    const int64_t first = position * (args.rotary / 4) + (Interleaved ? a / 8 : a / 4);
    const int64_t second = first + (Interleaved ? half / 8 : 1);
    load_angles(args, first, second, cosine);
    load_angles(args, first + half / 4, second + half / 4, sine);
  }
  if (Interleaved) weight = separate(weight);
  widen8<T>(weight.a, weight_a);
  widen8<T>(weight.b, weight_b);

#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const Runs pairs = Interleaved ? separate(runs[h]) : runs[h];
    float x[8], y[8], squares_x = 0, squares_y = 0;
    widen8<T>(pairs.a, x);
    widen8<T>(pairs.b, y);
#pragma unroll
    for (int i = 0; i < 8; ++i) squares_x += x[i] * x[i], squares_y += y[i] * y[i];
    const float mean = __fdividef(group_sum(squares_x + squares_y, lanes), args.head_dim);
    const float scale = rsqrtf(mean + args.eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int angle = Interleaved ? i / 2 + i % 2 * 4 : i;  // separate() alternates the runs.
      const float first = x[i] * weight_a[i], second = y[i] * weight_b[i];
      x[i] = (first * cosine[angle] - second * sine[angle]) * scale;
      y[i] = (second * cosine[angle] + first * sine[angle]) * scale;
    }
    const Runs turned = {narrow8<T>(x), narrow8<T>(y)};
    const Runs out = Interleaved ? separate(turned) : turned;  // It is its own inverse.
    if (h < heads) {
      store8(values + h * args.head_dim + a, out.a);
      store8(values + h * args.head_dim + b, out.b);
    }
  }
}

static int64_t threads(const QkNormRope& args) {
  return args.tokens * (groups_of(args.q_heads) + groups_of(args.k_heads)) * (args.head_dim / 16);
}

static bool takes(const QkNormRope& args) {
  return args.rotary % 16 == 0 && args.row_stride % 8 == 0 && threads(args) <= INT32_MAX &&
         is_aligned(args.qkv) && is_aligned(args.q_weight) && is_aligned(args.k_weight) &&
         is_aligned(args.cos_sin);
}

template <class T>
static void start(const QkNormRope& args, cudaStream_t stream) {
  const auto kernel = args.interleaved ? norm_and_rotate<T, true> : norm_and_rotate<T, false>;
  start_kernel(kernel, {dim3(ceil_div(threads(args), kThreads)), kThreads}, stream, args);
}

}  // namespace rope_vector
}  // namespace kernsmith
