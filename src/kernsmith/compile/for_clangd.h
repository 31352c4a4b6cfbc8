// What nvcc includes by itself, for an editor's clang, whose own wrappers lag behind the toolkits.
#pragma once
#define __CUDA_LIBDEVICE__  // CUDA's headers then give __global__ and its kin their meaning.
#include <cuda_runtime.h>
#include <__clang_cuda_builtin_vars.h>

// clang turns <<<...>>> into a call of one of these, by the version of the toolkit that it finds.
extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t = 0, void* = 0);
extern "C" unsigned cudaConfigureCall(dim3, dim3, size_t = 0, void* = 0);
