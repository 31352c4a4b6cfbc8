// Starting kernels. From Hopper on, one may start while its predecessor in the stream still runs,
// which hides a microsecond or so of launch time.
#pragma once

#include "platform.cuh"

namespace kernsmith {

// Every kernel calls this before it writes global memory, or relies on what it reads there.
__device__ inline void await_previous_kernel() {
#if KERNSMITH_TUNED && defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Shape {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
static void start_kernel(void (*kernel)(Parameters...), Shape shape, cudaStream_t stream,
                         const Arguments&... arguments) {
#if KERNSMITH_TUNED
  cudaFuncAttributes loaded = {};
  cudaFuncGetAttributes(&loaded, kernel);
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const unsigned awaits = loaded.ptxVersion >= 90;  // Older PTX runs on Hopper too, but can't wait.
  const cudaLaunchConfig_t config = {
      shape.blocks, dim3(shape.threads), shape.shared_bytes, stream, &early, awaits};
  cudaLaunchKernelEx(&config, kernel, arguments...);
#else
  kernel<<<shape.blocks, shape.threads, shape.shared_bytes, stream>>>(arguments...);
#endif
}

// Runs `launches` on the stream's device, and reports whether they started.
template <class Launches>
static Status on_stream(Stream stream, Launches launches) {
  int before = stream.device;
  if (stream.device >= 0 &&
      (cudaGetDevice(&before) != cudaSuccess || cudaSetDevice(stream.device) != cudaSuccess)) {
    return kLaunchFailed;
  }
  (void)cudaGetLastError();  // An earlier call's error isn't ours.
  launches(static_cast<cudaStream_t>(stream.handle));
  const bool started = cudaGetLastError() == cudaSuccess;
  if (before != stream.device) (void)cudaSetDevice(before);
  return started ? kOk : kLaunchFailed;
}

}  // namespace kernsmith
