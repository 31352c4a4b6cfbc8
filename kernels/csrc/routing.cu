// MoE routing: the K largest logits of each row, and the softmax over those alone. That equals a
// full softmax rescaled to sum to 1, without the other exponentials.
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

// `Lanes` threads share a row, and each holds `Held` of its keys in registers.
template <int Lanes, int Held>
__global__ void __launch_bounds__(kThreads) top_k_softmax(Routing args) {
  const int lane = threadIdx.x % Lanes, experts = args.experts, top_k = args.top_k;
  const int64_t row = int64_t(blockIdx.x) * (kThreads / Lanes) + threadIdx.x / Lanes;
  const bool is_real = row < args.tokens;
  const float* logits = args.logits + (is_real ? row : 0) * experts + lane;

  await_previous_kernel();
  uint32_t keys[Held];
#pragma unroll
  for (int j = 0; j < Held; ++j) {
    keys[j] = j * Lanes + lane < experts ? to_key(logits[j * Lanes]) : kTaken;
  }

  // The winner of round k is kept by lane k % Lanes, in slot k / Lanes.
  constexpr int kSlots = kMaxTopK / Lanes;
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

  float shares[kSlots], total = 0;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    shares[slot] = 0;
    if (slot * Lanes + lane < top_k) {  // Equal keys are set apart, since inf - inf is NaN.
      shares[slot] =
          won_key[slot] == top_key ? 1.0f : expf(to_logit(won_key[slot]) - to_logit(top_key));
    }
    total += shares[slot];
  }
  total = group_sum(total, Lanes);
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const int k = slot * Lanes + lane;
    if (is_real && k < top_k) {
      args.weights[row * top_k + k] = shares[slot] / total;
      args.ids[row * top_k + k] = won_id[slot];
      if (args.source_rows) args.source_rows[row * top_k + k] = k * args.tokens + row;
    }
  }
}

template <int Lanes, int Held>
static void start(const Routing& args, cudaStream_t stream) {
  const dim3 blocks(ceil_div(args.tokens, kThreads / Lanes));
  start_kernel(top_k_softmax<Lanes, Held>, {blocks, kThreads}, stream, args);
}

// Few lanes a row spend the fewest instructions, and many lanes finish a short batch soonest.
static auto choose(const Routing& args) {
  const bool is_long = args.tokens > 2048;
  if (args.experts <= 16) return is_long ? start<8, 2> : start<32, 2>;
  if (args.experts <= 64) return is_long ? start<8, 8> : start<32, 2>;
  if (args.experts <= 128) return is_long ? start<8, 16> : start<32, 4>;
  if (args.experts <= 256) return start<32, 8>;
  return args.experts <= 512 ? start<32, 16> : start<32, 32>;
}

}  // namespace routing

Status launch(const Routing& args, Stream stream) {
  if (args.tokens < 0 || args.tokens > INT32_MAX || args.experts > kMaxExperts || args.top_k < 1 ||
      args.top_k > kMaxTopK || args.top_k > args.experts ||
      (args.source_rows && args.tokens * args.top_k > INT32_MAX)) {
    return kBadArgument;
  }
  if (args.tokens == 0) return kOk;
  if (!args.logits || !args.weights || !args.ids) return kBadArgument;
  return on_stream(stream, [&](cudaStream_t on) { routing::choose(args)(args, on); });
}

}  // namespace kernsmith
