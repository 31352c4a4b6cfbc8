#include <cstdio>

extern "C" float scale();
extern "C" float scale_on_gpu(float x);

int main() { std::printf("The scale is %g, and the GPU makes 14 into %g.\n", scale(), scale_on_gpu(14)); }
