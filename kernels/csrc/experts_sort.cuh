// Sort the (token, expert) pairs by expert before the grouped products, and sum them back after.
#pragma once

#include "experts_common.cuh"

namespace kernsmith {
namespace experts_sort {

constexpr int kSortThreads = 512;
constexpr int kSumThreads = 128;

// Some rows of one expert.
struct __align__(16) Run {
  int expert, first_row, rows;
};

struct Order {
  int* starts;  // (experts + 1): each expert's first sorted row.
  int* tokens;  // For each sorted row.
  int* rows;    // For each pair.
  Run* runs;    // (run_count()), of which some are empty. May be null.
  int longest_run;
};

// Each expert gets one more than its whole runs, so it needs to know only where its rows start.
static int run_count(const Experts& args, int longest_run) {
  return args.tokens * args.top_k / longest_run + args.experts;
}

// One block for each expert. The order of its rows varies, but no result depends on that.
static __global__ void __launch_bounds__(kSortThreads) sort(Experts args, Order order) {
  __shared__ int cursor;
  const uint32_t expert = blockIdx.x;  // Unsigned, so that -1 is not an earlier one.
  const int pairs = args.tokens * args.top_k, top_k = args.top_k;
  if (threadIdx.x == 0) cursor = 0;
  await_previous_kernel();
  __syncthreads();
  int earlier = 0;
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs; pair += kSortThreads) {
    earlier += uint32_t(expert_of(args, pair)) < expert;
  }
  if (earlier) atomicAdd(&cursor, earlier);
  __syncthreads();
  const int start = cursor;
  if (threadIdx.x == 0) order.starts[expert] = start;
  __syncthreads();
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs; pair += kSortThreads) {
    if (uint32_t(expert_of(args, pair)) == expert) {
      const int row = atomicAdd(&cursor, 1);
      order.tokens[row] = pair / top_k;
      order.rows[pair] = row;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0 && expert == gridDim.x - 1) order.starts[gridDim.x] = cursor;
  if (!order.runs) return;
  const int end = cursor, longest = order.longest_run, first = start / longest + expert;
  const int parts = max(1, ceil_div(end - start, longest));
  const int share = ceil_div(ceil_div(end - start, parts), 16) * 16;
  // Ids out of range leave runs at the end that no expert needs.
  const int stop =
      expert == gridDim.x - 1 ? pairs / longest + gridDim.x : end / longest + expert + 1;
  for (int run = threadIdx.x; first + run < stop; run += kSortThreads) {
    const int row = start + min(run, parts) * share;
    order.runs[first + run] = {int(expert), row, max(0, min(share, end - row))};
  }
}

// Adds each token's results in the order of its experts, so that every run rounds alike.
template <class T>
__global__ void __launch_bounds__(kSumThreads)
    sum(Experts args, Order order, const uint16_t* results) {
  const int column = (blockIdx.y * kSumThreads + threadIdx.x) * 8;
  await_previous_kernel();
  if (column >= args.hidden) return;
  float sums[8] = {};
#pragma unroll 4
  for (int k = 0; k < args.top_k; ++k) {
    const int64_t pair = blockIdx.x * args.top_k + k;
    if (expert_of(args, pair) < 0) continue;
    float values[8];
    widen8<T>(load8(results + order.rows[pair] * args.hidden + column), values);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += args.weights[pair] * values[i];
  }
  store8(args.out + blockIdx.x * args.hidden + column, narrow8<T>(sums));
}

}  // namespace experts_sort
}  // namespace kernsmith
