// One header from each part of CCCL. The compiler's dependency list shows where each comes from.
#include <cub/version.cuh>
#include <cuda/std/version>
#include <nv/target>
#include <thrust/version.h>
