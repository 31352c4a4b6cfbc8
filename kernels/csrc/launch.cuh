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

// Runs `launches` on the stream's device, and reports whether they started.
template <class Launches>
static Status on_stream(Stream stream, Launches launches) {
  int before = stream.device;
  if (stream.device >= 0 &&
      (cudaGetDevice(&before) != cudaSuccess ||
       (before != stream.device && cudaSetDevice(stream.device) != cudaSuccess))) {
    return kLaunchFailed;
  }
  (void)cudaGetLastError();  // An earlier call's error isn't ours.
  launches(static_cast<cudaStream_t>(stream.handle));
  const bool started = cudaGetLastError() == cudaSuccess;
  if (before != stream.device) (void)cudaSetDevice(before);
  return started ? kOk : kLaunchFailed;
}

}  // namespace kernsmith
