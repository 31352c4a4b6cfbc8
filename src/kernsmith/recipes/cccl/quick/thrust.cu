// Thrust as ATen uses it: on torch's allocator, and behind c10::complex.
#include <ATen/cuda/ThrustAllocator.h>
#include <c10/util/complex.h>
#include <thrust/device_ptr.h>
#include <thrust/execution_policy.h>
#include <thrust/sequence.h>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/unique.h>

__global__ void exponentials(c10::complex<float>* values) {
  values[threadIdx.x] = std::exp(values[threadIdx.x]);
}

int64_t count_distinct(int64_t* data, int64_t n, cudaStream_t stream) {
  at::cuda::ThrustAllocator allocator;
  auto policy = thrust::cuda::par(allocator).on(stream);
  thrust::device_ptr<int64_t> first(data);
  thrust::sequence(policy, first, first + n);
  return thrust::unique(policy, first, first + n) - first;
}
