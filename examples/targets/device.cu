__device__ float times(float x, float by) { return x * by; }
