// Starting kernels. From Hopper on, one may start while its predecessor in the stream still runs,
// which hides a microsecond or so of launch time.
#pragma once

#include <stdio.h>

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

#if KERNSMITH_TUNED
// Of the code that the current device has loaded for a kernel. All zero if it has none.
struct Facts {
  int ptx_version, max_threads, multiprocessors;
};

// Asking the driver would take as long as the launch, so each thread asks once.
template <class Kernel>
static Facts facts_of(Kernel* kernel, size_t shared_bytes) {
  struct Known {
    Kernel* kernel;
    int device;
    Facts facts;
  };
  constexpr int kKept = 32;
  static thread_local Known known[kKept];
  static thread_local int count;
  int device = 0, multiprocessors = 0;
  cudaGetDevice(&device);
  for (const Known& each : known) {
    if (each.kernel == kernel && each.device == device) return each.facts;
  }
  cudaFuncAttributes loaded;
  if (cudaFuncGetAttributes(&loaded, kernel) != cudaSuccess) return {};
  if (shared_bytes && cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                           shared_bytes) != cudaSuccess) {
    (void)cudaGetLastError();  // It is for another GPU, and the caller has another kernel.
    loaded = {};
  }
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  const Facts facts = {loaded.ptxVersion, loaded.maxThreadsPerBlock, multiprocessors};
  known[count++ % kKept] = {kernel, device, facts};
  return facts;
}
#endif

template <class... Parameters, class... Arguments>
static void start_kernel(void (*kernel)(Parameters...), Shape shape, cudaStream_t stream,
                         const Arguments&... arguments) {
#if KERNSMITH_TUNED
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  // Older PTX runs on Hopper too, but can't wait.
  const unsigned awaits = facts_of(kernel, shape.shared_bytes).ptx_version >= 90;
  const cudaLaunchConfig_t config = {
      shape.blocks, dim3(shape.threads), shape.shared_bytes, stream, &early, awaits};
  cudaLaunchKernelEx(&config, kernel, arguments...);
#else
  kernel<<<shape.blocks, shape.threads, shape.shared_bytes, stream>>>(arguments...);
#endif
}

// Keeps CUDA's own words for last_error().
static Status failed(cudaError_t error) {
  (void)cudaGetLastError();  // It is reported here, and must not fail the next call too.
  const bool lacks_code =
      error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction;
  snprintf(last_error(), kErrorBytes, "%s (%s)%s", cudaGetErrorString(error),
           cudaGetErrorName(error),
           lacks_code ? ". It wasn't built for this GPU's arch: see `kernsmith inspect`" : "");
  return kLaunchFailed;
}

// Runs `launches`, which returns a Status, on the stream's device, and reports whether they started.
template <class Launches>
static Status on_stream(Stream stream, Launches launches) {
  int current = 0;
  cudaError_t error = cudaGetDevice(&current);
  if (error == cudaSuccess && stream.device >= 0 && stream.device != current) {
    error = cudaSetDevice(stream.device);
  }
  // As after one of torch's ops, an error that an earlier call has left is raised, not dropped.
  if (error == cudaSuccess) error = cudaGetLastError();
  if (error != cudaSuccess) return failed(error);
  const Status status = launches(static_cast<cudaStream_t>(stream.handle));
  error = cudaGetLastError();
  return error == cudaSuccess ? status : failed(error);
}

}  // namespace kernsmith
