// What extensions used of torch 1's GPU library, but for its tensors.
// No macro here evaluates its `state`: sources declare that as extern, and torch no longer defines it.
#pragma once

#include <ATen/cuda/CUDAContext.h>
#include <TH/TH.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>

namespace kernsmith_torch_1 {

inline at::Device gpu() { return {at::kCUDA, c10::cuda::current_device()}; }

inline THCState* no_state() { return nullptr; }

inline void* allocate(size_t bytes) {
  at::empty({0}, at::device(gpu()));  // The allocator must have been started.
  return c10::cuda::CUDACachingAllocator::raw_alloc(bytes);
}

inline cublasOperation_t operation(char transposed) {
  return transposed == 'n' || transposed == 'N' ? CUBLAS_OP_N : CUBLAS_OP_T;
}

// The three lists of matrices lie on the GPU.
inline void gemm_batched(char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k,
                         float alpha, const float* a[], int64_t lda, const float* b[], int64_t ldb,
                         float beta, float* c[], int64_t ldc, int64_t count) {
  const auto status = cublasSgemmBatched(at::cuda::getCurrentCUDABlasHandle(), operation(transpose_a),
                                         operation(transpose_b), m, n, k, &alpha, a, lda, b, ldb,
                                         &beta, c, ldc, count);
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cublasSgemmBatched failed with status ", int(status));
}

}  // namespace kernsmith_torch_1

// Both were methods of at::globalContext() that gave the state. Any other method can stand there.
#define getTHCState() hasOpenMP() ? kernsmith_torch_1::no_state() : nullptr
#define lazyInitCUDA() getTHCState()

#define THCudaCheck C10_CUDA_CHECK
#define THCudaCheckWarn C10_CUDA_CHECK_WARN
#define THCState_getCurrentStream(state) at::cuda::getCurrentCUDAStream().stream()
#define THCState_getCurrentBlasHandle(state) at::cuda::getCurrentCUDABlasHandle()
#define THCState_getCurrentDeviceProperties(state) at::cuda::getCurrentDeviceProperties()
#define THCudaMalloc(state, bytes) kernsmith_torch_1::allocate(bytes)
#define THCudaFree(state, pointer) c10::cuda::CUDACachingAllocator::raw_delete(pointer)
#define THCudaBlas_Sgemm(state, ...) kernsmith_torch_1::gemm<float>(kernsmith_torch_1::gpu(), __VA_ARGS__)
#define THCudaBlas_Sgemv(state, ...) kernsmith_torch_1::gemv<float>(kernsmith_torch_1::gpu(), __VA_ARGS__)
#define THCudaBlas_Dgemm(state, ...) kernsmith_torch_1::gemm<double>(kernsmith_torch_1::gpu(), __VA_ARGS__)
#define THCudaBlas_Dgemv(state, ...) kernsmith_torch_1::gemv<double>(kernsmith_torch_1::gpu(), __VA_ARGS__)
#define THCudaBlas_SgemmBatched(state, ...) kernsmith_torch_1::gemm_batched(__VA_ARGS__)
