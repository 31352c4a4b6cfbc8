extern "C" float scale();
__device__ float times(float x, float by);

__global__ void scale_one(float* x, float by) { *x = times(*x, by); }

// Returns NaN where there is no GPU.
extern "C" float scale_on_gpu(float x) {
  float* shared = nullptr;
  if (cudaMallocManaged(&shared, sizeof x) != cudaSuccess) return nanf("");
  *shared = x;
  scale_one<<<1, 1>>>(shared, scale());
  x = cudaDeviceSynchronize() == cudaSuccess ? *shared : nanf("");
  cudaFree(shared);
  return x;
}
