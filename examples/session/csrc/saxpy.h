#ifdef __cplusplus
extern "C" {
#endif

/* y = a * x + y, for arrays on the GPU. Returns 0, -1 for a bad argument, or CUDA's error. */
int saxpy(int count, float a, const float* x, float* y);

int launch_saxpy(int count, float a, const float* x, float* y);

#ifdef __cplusplus
}
#endif
