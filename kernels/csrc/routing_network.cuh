// Routing by sorting networks, which take a third of the instructions that rounds do.
//
// An expert's index takes the place of the low bits of its key, so that one min or max orders both.
// In the rare row where those bits could have decided a place, the warp routes in rounds instead.
#pragma once

#include "routing_rounds.cuh"

namespace kernsmith {
namespace routing {

__device__ inline void order(uint32_t& larger, uint32_t& smaller) {
  const uint32_t first = larger;
  larger = max(first, smaller), smaller = min(first, smaller);
}

// Batcher's odd-even merge of two sorted halves, over every `Step`th of `Count` keys.
template <int Count, int Step = 1>
__device__ inline void merge_halves(uint32_t* keys) {
  if constexpr (2 * Step < Count) {
    merge_halves<Count, 2 * Step>(keys), merge_halves<Count, 2 * Step>(keys + Step);
#pragma unroll
    for (int i = Step; i + Step < Count; i += 2 * Step) order(keys[i], keys[i + Step]);
  } else {
    order(keys[0], keys[Step]);
  }
}

template <int Count>
__device__ inline void sort_down(uint32_t* keys) {
  if constexpr (Count > 1) {
    sort_down<Count / 2>(keys), sort_down<Count / 2>(keys + Count / 2);
    merge_halves<Count>(keys);
  }
}

// Leaves in `best` the largest of two sorted lists, sorted.
template <int Top>
__device__ inline void keep_best(uint32_t (&best)[Top], const uint32_t (&other)[Top]) {
#pragma unroll
  for (int i = 0; i < Top; ++i) best[i] = max(best[i], other[Top - 1 - i]);
#pragma unroll
  for (int step = Top / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < Top; ++i) {
      if (!(i & step)) order(best[i], best[i + step]);
    }
  }
}

template <class T>
__device__ inline float4 widen4(uint2 bits) {
  return {T::widen(bits.x), T::widen(bits.x >> 16), T::widen(bits.y), T::widen(bits.y >> 16)};
}

template <int Lanes, int Held, int Top>
__global__ void __launch_bounds__(kThreads) sorted_top_k_softmax(Routing args) {
  constexpr uint32_t kIndexBits = Lanes * Held - 1;
  const Row<Lanes> row(args);
  const int top_k = args.top_k, last_four = args.experts / 4 - 1;
  await_previous_kernel();

  float4 fours[Held / 4];
  const auto load = [&](auto four) {
#pragma unroll
    for (int j = 0; j < Held / 4; ++j) {
      fours[j] = four(row.start / 4 + min(j * Lanes + row.lane, last_four));
    }
  };
  const uint2* halves = static_cast<const uint2*>(args.logits);
  const float4* floats = static_cast<const float4*>(args.logits);
  if (args.dtype == kFp32) load([&](int64_t i) { return floats[i]; });
  else if (args.dtype == kBf16) load([&](int64_t i) { return widen4<Bf16>(halves[i]); });
  else load([&](int64_t i) { return widen4<Fp16>(halves[i]); });

  uint32_t keys[Held], all_bits = 0, best[Top], other[Top];
#pragma unroll
  for (int j = 0; j < Held; ++j) {
    const int four = j / 4 * Lanes + row.lane;
    const float logit = (&fours[j / 4].x)[j % 4];
    all_bits |= __float_as_uint(logit);
    keys[j] = four > last_four ? kTaken : (to_key(logit) | kIndexBits) ^ (four * 4 + j % 4);
  }
#pragma unroll
  for (int first = 0; first < Held; first += Top) {
#pragma unroll
    for (int i = 0; i < Top; ++i) (first ? other : best)[i] = keys[first + i];
    sort_down<Top>(first ? other : best);
    if (first) keep_best(best, other);
  }
#pragma unroll
  for (int offset = 1; offset < Lanes; offset *= 2) {
#pragma unroll
    for (int i = 0; i < Top; ++i) other[i] = shuffle_xor(best[i], offset);
    keep_best(best, other);
  }

  // Logits that came from 16 bits lose nothing. Otherwise no two keys down to the last place, and
  // none behind it, may be equal but for their index.
  if (__any_sync(0xffffffffu, all_bits & kIndexBits)) {
    uint32_t last = best[0];
    int contenders = 0;
    bool is_close = false;
#pragma unroll
    for (int k = 1; k < Top; ++k) {
      if (k < top_k) is_close |= (last ^ best[k]) <= kIndexBits, last = best[k];
    }
#pragma unroll
    for (int j = 0; j < Held; ++j) contenders += keys[j] >= (last & ~kIndexBits);
#pragma unroll
    for (int offset = 1; offset < Lanes; offset *= 2) contenders += shuffle_xor(contenders, offset);
    if (__any_sync(0xffffffffu, is_close || contenders != top_k)) {
      return route_in_rounds<Lanes, Held, Top>(args, row);
    }
  }

  constexpr int kSlots = ceil_div(Top, Lanes);
  uint32_t won_key[kSlots] = {}, won_id[kSlots] = {};
#pragma unroll
  for (int k = 0; k < Top; ++k) {
    if (k % Lanes == row.lane) won_id[k / Lanes] = ~best[k] & kIndexBits;
  }
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    if (slot * Lanes + row.lane < top_k) {
      won_key[slot] = to_key(logit_at(args, row.start + won_id[slot]));
    }
  }
  write_softmax(args, row, won_key, won_id, __shfl_sync(0xffffffffu, won_key[0], 0, Lanes));
}

}  // namespace routing
}  // namespace kernsmith
