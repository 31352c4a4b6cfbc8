// Scratch memory that follows a stream's order, so that streams and captured graphs never share it.
#pragma once

#include <mutex>

#include "platform.cuh"

namespace kernsmith {

// Our own pool for the current device. The default one gives its memory back at every
// synchronisation, which makes the next call slow.
static cudaMemPool_t scratch_pool() {
  constexpr int kMaxDevices = 64;
  static cudaMemPool_t pools[kMaxDevices];
  static std::once_flag made[kMaxDevices];
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess || device >= kMaxDevices) return nullptr;
  std::call_once(made[device], [device] {
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // A capture may be under way.
    cudaThreadExchangeStreamCaptureMode(&mode);
    uint64_t keep = UINT64_MAX;
    if (cudaMemPoolCreate(&pools[device], &properties) == cudaSuccess) {
      cudaMemPoolSetAttribute(pools[device], cudaMemPoolAttrReleaseThreshold, &keep);
    }
    cudaThreadExchangeStreamCaptureMode(&mode);
  });
  return pools[device];
}

// Some virtual GPUs have none.
static bool has_pools() {
  int device = 0, supported = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, device);
  return supported;
}

// Null if there is no room. Any other error is left for cudaGetLastError().
static void* allocate_scratch(size_t bytes, cudaStream_t stream) {
  void* memory = nullptr;
  const cudaMemPool_t pool = scratch_pool();
  if (pool && cudaMallocFromPoolAsync(&memory, bytes, pool, stream) == cudaSuccess) return memory;
  if (cudaPeekAtLastError() == cudaErrorMemoryAllocation) (void)cudaGetLastError();
  return nullptr;
}

}  // namespace kernsmith
