// The three kernels, as plain C++ with no CUDA or torch type. Each launch runs on the given
// stream, never waits for the GPU, and returns a Status.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)
namespace kernsmith {

enum Status { kOk = 0, kBadArgument = -1, kLaunchFailed = -2, kNoScratch = -4 };
enum Dtype { kFp16 = 0, kBf16 = 1, kFp32 = 2 };

struct Stream {
  void* handle;
  // -1 is the calling thread's current device. Any other is left current: only the caller knows
  // whether going back would make a context on a GPU that the process doesn't use.
  int device = -1;
};

// Why this thread's last launch returned kLaunchFailed or kNoScratch.
constexpr size_t kErrorBytes = 512;
inline char* last_error() {
  static thread_local char text[kErrorBytes];
  return text;
}

constexpr int kMaxExperts = 1024;
constexpr int kMaxTopK = 32;

struct Routing {
  const void* logits;    // (tokens, experts)
  float* weights;        // (tokens, top_k)
  int32_t* ids;          // (tokens, top_k)
  int32_t* source_rows;  // (tokens, top_k), holding k * tokens + t. May be null.
  int64_t tokens, experts, top_k;
  Dtype dtype = kFp32;  // Of the logits.
};
Status launch(const Routing& args, Stream stream);

struct Experts {
  const uint16_t* x;     // (tokens, hidden)
  const uint16_t* w13;   // (experts, 2 * inner, hidden)
  const uint16_t* w2;    // (experts, hidden, inner)
  const float* weights;  // (tokens, top_k)
  const void* ids;       // (tokens, top_k). An id out of range adds nothing.
  uint16_t* out;         // (tokens, hidden)
  int64_t tokens, hidden, experts, inner, top_k;
  Dtype dtype;
  bool wide_ids;  // int64, not int32.
  void* scratch;  // If null, it comes from a stream-ordered pool.
  size_t scratch_size;  // With less than scratch_bytes(), the tokens run in batches.
};
// 0 for sizes that launch() refuses, and for a build whose kernel needs none.
size_t scratch_bytes(const Experts& args);
Status launch(const Experts& args, Stream stream);

struct QkNormRope {
  uint16_t* qkv;  // (tokens, row_stride), starting with the Q heads and then the K heads.
  const uint16_t* q_weight;
  const uint16_t* k_weight;
  const void* cos_sin;          // (positions, rotary)
  const int64_t* position_ids;  // A token whose position is outside cos_sin stays as it is.
  int64_t tokens, row_stride, positions;
  int q_heads, k_heads, head_dim, rotary;
  float eps;
  bool interleaved;
  Dtype dtype, cos_sin_dtype;
};
Status launch(const QkNormRope& args, Stream stream);

}  // namespace kernsmith
#pragma GCC visibility pop
