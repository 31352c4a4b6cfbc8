// Hopper's own instructions, one function each. Shared memory goes by its 32-bit address.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "ampere.cuh"

namespace kernsmith {
namespace hopper {

constexpr int kWarpgroup = 128;
constexpr int kRowBytes = 128;  // Of a swizzled tile: 64 values of 16 bits.
constexpr int kMaxColumns = 160;
using Accumulators = float[kMaxColumns / 2];  // One thread's share of a 64 x 160 result.

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

using ampere::address;
using ampere::copy16;

__device__ inline void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

__device__ inline void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void barrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void barrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ inline void sync_warpgroup(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kWarpgroup) : "memory");
}

// Orders ordinary accesses to shared memory before those of the tensor cores and the copy engine.
__device__ inline void fence_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void copy_box(uint32_t to, const CUtensorMap& map, int column, int row,
                                uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// Stores four 8 x 8 matrices, each transposed.
__device__ inline void store_transposed(uint32_t to, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// Describes a tile of 128-byte rows, swizzled in blocks of eight.
__device__ inline uint64_t describe(uint32_t tile) {
  return (tile & 0x3ffff) >> 4 | 1ull << 16 | uint64_t(8 * kRowBytes >> 4) << 32 | 1ull << 62;
}

__device__ inline void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void mma_finish() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from reading results before mma_finish().
__device__ inline void pin(Accumulators& d) {
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

// wgmma spells out its registers, so each width needs its own list. All share one operand order.
#define KS_D16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define KS_D32 KS_D16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define KS_D64 KS_D32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define KS_D96 KS_D64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define KS_D128 KS_D96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define KS_D144 KS_D128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define KS_D160 KS_D144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define KS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define KS_20(i) KS_4(i), KS_4(i + 4), KS_4(i + 8), KS_4(i + 12), KS_4(i + 16)
#define KS_MMA(N, TYPE)                                                                \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %82, 0;\n"                          \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE         \
               " {" KS_D##N "}, %80, %81, add, 1, 1, 0, 0; }"                          \
               : KS_20(0), KS_20(20), KS_20(40), KS_20(60)                             \
               : "l"(a), "l"(b), "r"(int(accumulate)))
#define KS_WIDTH(N)                                           \
  if constexpr (Columns == N && std::is_same_v<T, Bf16>) {    \
    KS_MMA(N, "bf16");                                        \
  } else if constexpr (Columns == N) {                        \
    KS_MMA(N, "f16");                                         \
  }

// d (64 x Columns) = a (64 x 16) times the transpose of b (Columns x 16), plus d if `accumulate`.
template <class T, int Columns>
__device__ inline void mma(Accumulators& d, uint64_t a, uint64_t b, bool accumulate) {
  KS_WIDTH(16) KS_WIDTH(32) KS_WIDTH(64) KS_WIDTH(96) KS_WIDTH(128) KS_WIDTH(144) KS_WIDTH(160)
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

// Describes a row-major matrix of 16-bit values for copy_box(), without linking to the driver.
static bool describe_matrix(CUtensorMap& map, const void* data, uint64_t rows, uint64_t columns,
                            uint32_t box_rows) {
  static const auto encode = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  const cuuint64_t sizes[] = {columns, rows}, pitch[] = {columns * 2};
  const cuuint32_t box[] = {kRowBytes / 2, box_rows}, steps[] = {1, 1};
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes,
                          pitch, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace hopper
}  // namespace kernsmith
