// What extensions used of torch 1's GPU library, but for its tensors.
// No macro here evaluates its `state`: sources declare that as extern, and torch no longer defines it.
#pragma once

#include <ATen/cuda/CUDAContext.h>
#include <TH/TH.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>

namespace kernsmith_torch_1 {

inline THCState* no_state() { return nullptr; }

inline void* allocate(size_t bytes) {
  at::empty({0}, at::device(at::kCUDA));  // The allocator must have been started.
  return c10::cuda::CUDACachingAllocator::raw_alloc(bytes);
}

inline cublasOperation_t operation(char transposed) {
  return is_plain(transposed) ? CUBLAS_OP_N : CUBLAS_OP_T;
}

inline void check(cublasStatus_t status) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed with status ", int(status));
}

// For a matrix of one column, torch 1 took any leading dimension, and cuBLAS doesn't.
inline int64_t leading(int64_t given, char transposed, int64_t rows, int64_t columns) {
  if (!is_plain(transposed)) std::swap(rows, columns);
  return columns > 1 ? given : std::max<int64_t>(rows, 1);
}

// `multiply` is one of cuBLAS's gemm functions, and a batched one has a count as `more`.
template <class T, class Multiply, class A, class B, class C, class... More>
void gpu_gemm(Multiply multiply, char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k,
              T alpha, A a, int64_t lda, B b, int64_t ldb, T beta, C c, int64_t ldc, More... more) {
  check(multiply(at::cuda::getCurrentCUDABlasHandle(), operation(transpose_a), operation(transpose_b),
                 m, n, k, &alpha, a, leading(lda, transpose_a, m, k), b,
                 leading(ldb, transpose_b, k, n), &beta, c, leading(ldc, 'n', m, n), more...));
}

template <class T, class Multiply>
void gpu_gemv(Multiply multiply, char transposed, int64_t m, int64_t n, T alpha, const T* a,
              int64_t lda, const T* x, int64_t x_step, T beta, T* y, int64_t y_step) {
  check(multiply(at::cuda::getCurrentCUDABlasHandle(), operation(transposed), m, n, &alpha, a,
                 leading(lda, 'n', m, n), x, x_step, &beta, y, y_step));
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
#define THCudaBlas_Sgemm(state, ...) kernsmith_torch_1::gpu_gemm<float>(cublasSgemm, __VA_ARGS__)
#define THCudaBlas_Dgemm(state, ...) kernsmith_torch_1::gpu_gemm<double>(cublasDgemm, __VA_ARGS__)
#define THCudaBlas_Sgemv(state, ...) kernsmith_torch_1::gpu_gemv<float>(cublasSgemv, __VA_ARGS__)
#define THCudaBlas_Dgemv(state, ...) kernsmith_torch_1::gpu_gemv<double>(cublasDgemv, __VA_ARGS__)
#define THCudaBlas_SgemmBatched(state, ...) \
  kernsmith_torch_1::gpu_gemm<float>(cublasSgemmBatched, __VA_ARGS__)
