// The selections, reductions and sorts of ATen/cuda/cub.cuh, as unique and sort use them.
#include <ATen/cuda/cub.cuh>

struct Larger {
  __host__ __device__ int operator()(int a, int b) const { return a > b ? a : b; }
};

void select_and_sort(const int* in, int* out, const int64_t* order, int64_t* counts, int64_t n) {
  at::cuda::cub::unique(in, out, counts, n);
  at::cuda::cub::run_length_encode(in, out, counts, counts + n, n);
  at::cuda::cub::reduce(in, out, n, Larger{}, 0);
  at::cuda::cub::segmented_sort_pairs(in, out, order, counts, n, int64_t{1}, in, in + 1);
}
