// The scans of ATen/cuda/cub.cuh, as cumsum and nonzero use them.
#include <ATen/cuda/cub.cuh>

struct Plus {
  template <typename T>
  __host__ __device__ T operator()(T a, T b) const { return a + b; }
};

void scans(const float* in, float* out, const int64_t* counts, int64_t* offsets, int64_t n) {
  at::cuda::cub::inclusive_scan(in, out, Plus{}, n);
  at::cuda::cub::exclusive_scan(counts, offsets, Plus{}, int64_t{0}, n);
}
