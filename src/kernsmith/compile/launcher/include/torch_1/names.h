// The helpers that torch 1 had, in today's terms. This includes nothing, so that it can come before
// any of a source's own lines: a macro needs its headers only where it is used.
#pragma once

#ifndef AT_CHECK
#define AT_CHECK TORCH_CHECK
#endif
#ifndef AT_WARN
#define AT_WARN TORCH_WARN
#endif
#ifndef AT_INDEX_ERROR
#define AT_INDEX_ERROR(...) TORCH_CHECK_INDEX(false, __VA_ARGS__)
#endif
#ifndef AT_DISPATCH_ALL_TYPES_AND_HALF
#define AT_DISPATCH_ALL_TYPES_AND_HALF(...) \
  AT_DISPATCH_ALL_TYPES_AND(at::ScalarType::Half, __VA_ARGS__)
#endif

#ifdef __cplusplus
#ifdef __CUDACC__
#define KERNSMITH_ANYWHERE __host__ __device__
#else
#define KERNSMITH_ANYWHERE
#endif

template <class T>
KERNSMITH_ANYWHERE constexpr T THCCeilDiv(T total, T part) {
  return (total + part - 1) / part;
}

template <class T>
KERNSMITH_ANYWHERE constexpr T THCRoundUp(T total, T part) {
  return THCCeilDiv(total, part) * part;
}

struct THCState;  // Today torch keeps that state itself, so nothing reads one.
#endif
