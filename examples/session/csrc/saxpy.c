#include <saxpy.h>

int saxpy(int count, float a, const float* x, float* y) {
  if (count < 0 || !x || !y) return -1;
  return count ? launch_saxpy(count, a, x, y) : 0;
}
