// Instructions of Ampere and later, one function each. Shared memory goes by its 32-bit address.
#pragma once

#include <type_traits>

#include "platform.cuh"

namespace kernsmith {
namespace ampere {
#if KERNSMITH_AMPERE

__device__ inline uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Copies `bytes` bytes, and fills the rest of 16 with zeros.
__device__ inline void copy16(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once at most `Pending` groups of copies are under way.
template <int Pending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four 8 x 8 matrices. Each lane names one row.
__device__ inline void load_matrices(uint32_t (&m)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

#define KS_MMA_SYNC(TYPE)                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"   \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d (16 x 8) += a (16 x 16) times the transpose of b (8 x 16).
template <class T>
__device__ inline void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
  if constexpr (std::is_same_v<T, Bf16>) {
    KS_MMA_SYNC("bf16");
  } else {
    KS_MMA_SYNC("f16");
  }
}

#endif
}  // namespace ampere
}  // namespace kernsmith
