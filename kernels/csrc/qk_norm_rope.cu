// Fused QK-norm and RoPE: check the arguments, and choose a kernel.
#include "qk_norm_rope_portable.cuh"
#if KERNSMITH_TUNED
#include "qk_norm_rope_vector.cuh"
#endif

namespace kernsmith {

template <class T>
static void start_rope(const QkNormRope& args, cudaStream_t stream) {
#if KERNSMITH_TUNED
  if (rope_vector::takes(args)) return rope_vector::start<T>(args, stream);
#endif
  rope_portable::start<T>(args, stream);
}

Status launch(const QkNormRope& args, Stream stream) {
  const bool known_size = args.head_dim == 64 || args.head_dim == 128 || args.head_dim == 256;
  if (!known_size || args.rotary < 0 || args.rotary > args.head_dim || args.rotary % 2 ||
      args.tokens < 0 || args.tokens > INT32_MAX || args.q_heads < 0 || args.k_heads < 0 ||
      args.dtype == kFp32) {
    return kBadArgument;
  }
  if (args.tokens == 0 || args.q_heads + args.k_heads == 0) return kOk;
  return on_stream(stream, [&](cudaStream_t on) {
    args.dtype == kBf16 ? start_rope<Bf16>(args, on) : start_rope<Fp16>(args, on);
    return kOk;
  });
}

}  // namespace kernsmith
