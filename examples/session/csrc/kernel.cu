#include <saxpy.h>

__global__ void saxpy_kernel(int count, float a, const float* x, float* y) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) y[index] += a * x[index];
}

int launch_saxpy(int count, float a, const float* x, float* y) {
  saxpy_kernel<<<(count - 1) / 256 + 1, 256>>>(count, a, x, y);
  return cudaGetLastError();
}
