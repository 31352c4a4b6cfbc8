// What extensions used of torch 1's CPU library, but for its tensors.
#pragma once

#include <ATen/ATen.h>

#include <cstdarg>
#include <cstdio>
#include <string>

namespace kernsmith_torch_1 {

inline std::string formatted(const char* format, ...) {
  char text[1024];
  va_list values;
  va_start(values, format);
  std::vsnprintf(text, sizeof text, format, values);
  va_end(values);
  return text;
}

inline bool is_plain(char transposed) { return transposed == 'n' || transposed == 'N'; }

// BLAS counts by columns, and `transposed` is its letter for what to do with the matrix.
template <class T>
at::Tensor matrix(const T* data, char transposed, int64_t rows, int64_t columns, int64_t leading) {
  const int64_t strides[] = {is_plain(transposed) ? 1 : leading, is_plain(transposed) ? leading : 1};
  return at::from_blob(const_cast<T*>(data), {rows, columns}, strides, at::dtype<T>());
}

template <class T>
void gemm(char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k, T alpha, const T* a,
          int64_t lda, const T* b, int64_t ldb, T beta, T* c, int64_t ldc) {
  if (m == 0 || n == 0) return;
  matrix(c, 'n', m, n, ldc)
      .addmm_(matrix(a, transpose_a, m, k, lda), matrix(b, transpose_b, k, n, ldb), beta, alpha);
}

template <class T>
void gemv(char transposed, int64_t m, int64_t n, T alpha, const T* a, int64_t lda, const T* x,
          int64_t x_step, T beta, T* y, int64_t y_step) {
  const int64_t rows = is_plain(transposed) ? m : n;
  const int64_t columns = is_plain(transposed) ? n : m;
  // Each vector is a matrix of one row, whose columns lie a step apart.
  gemm<T>('n', is_plain(transposed) ? 't' : 'n', 1, rows, columns, alpha, x, x_step, a, lda, beta, y,
          y_step);
}

}  // namespace kernsmith_torch_1

#define THError(...) TORCH_CHECK(false, kernsmith_torch_1::formatted(__VA_ARGS__))
#define THAssert(condition) TORCH_CHECK(condition)
#define THAssertMsg(condition, ...) TORCH_CHECK(condition, kernsmith_torch_1::formatted(__VA_ARGS__))
#define THArgCheck(condition, argument, ...) THAssertMsg(condition, __VA_ARGS__)
#define THFloatBlas_gemm(...) kernsmith_torch_1::gemm<float>(__VA_ARGS__)
#define THFloatBlas_gemv(...) kernsmith_torch_1::gemv<float>(__VA_ARGS__)
#define THDoubleBlas_gemm(...) kernsmith_torch_1::gemm<double>(__VA_ARGS__)
#define THDoubleBlas_gemv(...) kernsmith_torch_1::gemv<double>(__VA_ARGS__)
