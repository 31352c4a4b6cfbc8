// What differs between nvcc, CoreX's clang and hipcc, and the helpers that all kernels share.
#pragma once

#include "kernels.h"

#if defined(__HIPCC__)
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#define cudaError_t hipError_t
#define cudaErrorInvalidDeviceFunction hipErrorInvalidDeviceFunction
#define cudaErrorNoKernelImageForDevice hipErrorNoBinaryForGpu
#define cudaGetDevice hipGetDevice
#define cudaGetErrorName hipGetErrorName
#define cudaGetErrorString hipGetErrorString
#define cudaGetLastError hipGetLastError
#define cudaSetDevice hipSetDevice
#define cudaStream_t hipStream_t
#define cudaSuccess hipSuccess
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

// Define KERNSMITH_PORTABLE to get from nvcc just what CoreX and ROCm get.
#if defined(__NVCC__) && CUDART_VERSION >= 12000 && !defined(KERNSMITH_PORTABLE)
#define KERNSMITH_TUNED 1
#else
#define KERNSMITH_TUNED 0
#endif

#if KERNSMITH_TUNED && defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define KERNSMITH_AMPERE 1
#else
#define KERNSMITH_AMPERE 0
#endif

namespace kernsmith {

// Threads work in aligned groups of at most this many, so a warp may have 32 lanes or 64.
// Every thread of a block must reach each shuffle.
constexpr int kGroup = 32;

template <class Value>
__device__ inline Value shuffle_xor(Value value, int offset) {
#if defined(__HIPCC__)
  return __shfl_xor(value, offset);
#elif defined(__ILUVATAR__)
  return __shfl_xor_sync(__activemask(), value, offset);
#else
  return __shfl_xor_sync(0xffffffffu, value, offset);
#endif
}

__device__ inline float group_sum(float value, int lanes = kGroup) {
#pragma unroll
  for (int offset = kGroup / 2; offset > 0; offset /= 2) {
    if (offset < lanes) value += shuffle_xor(value, offset);
  }
  return value;
}

// The 16-bit types, as conversions of their bits: CoreX's SDK has no bfloat16 header.
struct Fp16 {
  static __device__ float widen(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  static __device__ uint16_t narrow(float value) { return __half_as_ushort(__float2half(value)); }
  static __device__ uint32_t pack(float low, float high) {
#if KERNSMITH_AMPERE
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow(low) | uint32_t(narrow(high)) << 16;
#endif
  }
};

struct Bf16 {
  static __device__ float widen(uint16_t bits) { return __uint_as_float(uint32_t(bits) << 16); }
  static __device__ uint16_t narrow(float value) {
    const uint32_t bits = __float_as_uint(value);  // Rounds to nearest, and ties to even.
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static __device__ uint32_t pack(float low, float high) {
#if KERNSMITH_AMPERE
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow(low) | uint32_t(narrow(high)) << 16;
#endif
  }
};

// Eight 16-bit values move as one 16-byte word.
__device__ inline uint4 load8(const uint16_t* from) {
  return *reinterpret_cast<const uint4*>(from);
}

__device__ inline void store8(uint16_t* to, uint4 packed) {
  *reinterpret_cast<uint4*>(to) = packed;
}

template <class T>
__device__ inline void widen8(uint4 packed, float (&values)[8]) {
  const uint32_t pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = T::widen(pairs[i] & 0xffff);
    values[2 * i + 1] = T::widen(pairs[i] >> 16);
  }
}

template <class T>
__device__ inline uint4 narrow8(const float (&v)[8]) {
  return make_uint4(T::pack(v[0], v[1]), T::pack(v[2], v[3]), T::pack(v[4], v[5]),
                    T::pack(v[6], v[7]));
}

template <class T>
__device__ inline float dot8(uint4 packed, const float (&other)[8], float sum) {
  float values[8];
  widen8<T>(packed, values);
#pragma unroll
  for (int i = 0; i < 8; ++i) sum += values[i] * other[i];
  return sum;
}

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int count, int size) {
  return (count + size - 1) / size;
}

static inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
}

}  // namespace kernsmith
