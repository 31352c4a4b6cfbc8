// Routing in K rounds, each of which takes the largest logit that is left. It runs on any GPU.
#pragma once

#include "launch.cuh"

namespace kernsmith {
namespace routing {

constexpr int kThreads = 128;
constexpr uint32_t kTaken = 0;  // Below the key of every logit, -inf included.

// Keys order like their logits. NaN counts as -inf, and -0 as 0.
__device__ inline uint32_t to_key(float logit) {
  const uint32_t bits = __float_as_uint(fmaxf(logit, -INFINITY) + 0.0f);
  return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000u);
}

__device__ inline float to_logit(uint32_t key) {
  return __uint_as_float(key >> 31 ? key ^ 0x80000000u : ~key);
}

template <int Lanes>
__device__ inline uint32_t group_max(uint32_t value) {
#pragma unroll
  for (int offset = Lanes / 2; offset > 0; offset /= 2) {
    const uint32_t other = shuffle_xor(value, offset);
    value = other > value ? other : value;
  }
  return value;
}

#if KERNSMITH_AMPERE
template <>
__device__ inline uint32_t group_max<32>(uint32_t value) {
  return __reduce_max_sync(0xffffffffu, value);
}
#endif

__device__ inline float logit_at(const Routing& args, int64_t index) {
  if (args.dtype == kFp32) return static_cast<const float*>(args.logits)[index];
  const uint16_t bits = static_cast<const uint16_t*>(args.logits)[index];
  return args.dtype == kBf16 ? Bf16::widen(bits) : Fp16::widen(bits);
}

// `Lanes` threads share a row. Rows past the last one read the first, and write nothing.
template <int Lanes>
struct Row {
  int lane;
  int64_t index, start;
  bool is_real;

  __device__ Row(const Routing& args) {
    lane = threadIdx.x % Lanes;
    index = int64_t(blockIdx.x) * (kThreads / Lanes) + threadIdx.x / Lanes;
    is_real = index < args.tokens;
    start = is_real ? index * args.experts : 0;
  }
};

// The winner of place k is held by lane k % Lanes, in slot k / Lanes.
template <int Lanes, int Slots>
__device__ inline void write_softmax(const Routing& args, const Row<Lanes>& row,
                                     const uint32_t (&keys)[Slots], const uint32_t (&ids)[Slots],
                                     uint32_t top_key) {
  const int top_k = args.top_k;
  float shares[Slots], total = 0;
#pragma unroll
  for (int slot = 0; slot < Slots; ++slot) {
    shares[slot] = 0;
    if (slot * Lanes + row.lane < top_k) {  // Equal keys are set apart, since inf - inf is NaN.
      shares[slot] = keys[slot] == top_key ? 1.0f : expf(to_logit(keys[slot]) - to_logit(top_key));
    }
    total += shares[slot];
  }
  total = group_sum(total, Lanes);
#pragma unroll
  for (int slot = 0; slot < Slots; ++slot) {
    const int k = slot * Lanes + row.lane;
    if (row.is_real && k < top_k) {
      args.weights[row.index * top_k + k] = __fdividef(shares[slot], total);
      args.ids[row.index * top_k + k] = ids[slot];
      if (args.source_rows) args.source_rows[row.index * top_k + k] = k * args.tokens + row.index;
    }
  }
}

// Each lane holds `Held` of the row's keys in registers.
template <int Lanes, int Held, int MaxTopK>
__device__ inline void route_in_rounds(const Routing& args, const Row<Lanes>& row) {
  const int lane = row.lane, experts = args.experts, top_k = args.top_k;
  uint32_t keys[Held];
  const auto load = [&](auto logit) {
#pragma unroll
    for (int j = 0; j < Held; ++j) {
      keys[j] = j * Lanes + lane < experts ? to_key(logit(row.start + j * Lanes + lane)) : kTaken;
    }
  };
  if (args.dtype == kFp32) {
    load([&](int64_t index) { return static_cast<const float*>(args.logits)[index]; });
  } else {
    load([&](int64_t index) { return logit_at(args, index); });
  }

  constexpr int kSlots = ceil_div(MaxTopK, Lanes);
  uint32_t won_key[kSlots] = {}, won_id[kSlots] = {}, top_key = 0;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll 1
    for (int keeper = 0; keeper < Lanes && slot * Lanes + keeper < top_k; ++keeper) {
      uint32_t best = keys[0];
#pragma unroll
      for (int j = 1; j < Held; ++j) best = keys[j] > best ? keys[j] : best;
      best = group_max<Lanes>(best);

      uint32_t first = kMaxExperts;
#pragma unroll
      for (int j = Held - 1; j >= 0; --j) first = keys[j] == best ? j * Lanes : first;
      const uint32_t id = ~group_max<Lanes>(~(first + lane));  // The lowest index wins a tie.
#pragma unroll
      for (int j = 0; j < Held; ++j) keys[j] = id - lane == j * Lanes ? kTaken : keys[j];

      top_key = best > top_key ? best : top_key;
      if (lane == keeper) won_key[slot] = best, won_id[slot] = id;
    }
  }
  write_softmax(args, row, won_key, won_id, top_key);
}

template <int Lanes, int Held>
__global__ void __launch_bounds__(kThreads) top_k_softmax(Routing args) {
  const Row<Lanes> row(args);
  await_previous_kernel();
  route_in_rounds<Lanes, Held, kMaxTopK>(args, row);
}

}  // namespace routing
}  // namespace kernsmith
