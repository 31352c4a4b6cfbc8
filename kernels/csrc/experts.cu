// MoE experts: check the arguments, and choose among the kernels.
#include "experts_portable.cuh"
#if KERNSMITH_TUNED
#include "experts_gemv.cuh"
#include "experts_hopper.cuh"
#include "experts_sort.cuh"
#include "scratch.cuh"
#endif

namespace kernsmith {

#if KERNSMITH_TUNED

// In the scratch memory: activations (pairs, I), results (pairs, H), then the sort's indices.
size_t scratch_bytes(const Experts& args) {
  const size_t pairs = args.tokens * args.top_k;
  return pairs * (args.inner + args.hidden) * 2 + (2 * pairs + args.experts + 1) * sizeof(int);
}

template <class T>
static bool start_on_hopper(const Experts& args, uint16_t* activations, cudaStream_t stream) {
  using namespace experts_hopper;
  using namespace experts_sort;
  const int experts = args.experts, hidden = args.hidden, inner = args.inner;
  const int64_t pairs = args.tokens * args.top_k;
  CUtensorMap w13, w2;
  if (args.experts * (2 * args.inner + args.hidden) > INT32_MAX || !is_ready<T>() ||
      !describe_matrix(w13, args.w13, args.experts * 2 * inner, hidden, kBoxRows) ||
      !describe_matrix(w2, args.w2, args.experts * hidden, inner, kBoxRows)) {
    return false;
  }
  uint16_t* results = activations + pairs * inner;
  int* indices = reinterpret_cast<int*>(results + pairs * hidden);
  const Order order = {indices + 2 * pairs, indices, indices + pairs};
  const int* starts = order.starts;
  const Product up = {args.x, activations, starts, order.tokens, experts, inner, hidden, true};
  const Product down = {activations, results, starts, nullptr, experts, hidden, inner, false};
  const dim3 by_token(args.tokens, ceil_div(hidden / 8, kSumThreads));

  start_kernel(sort, {dim3(experts), kSortThreads}, stream, args, order);
  start<T>(w13, up, stream);
  start<T>(w2, down, stream);
  start_kernel(sum<T>, {by_token, kSumThreads}, stream, args, order, results);
  return true;
}

template <class T>
static bool start_tuned(const Experts& args, cudaStream_t stream) {
  if (!experts_gemv::takes(args)) return false;
  void* scratch = args.scratch ? args.scratch : allocate_scratch(scratch_bytes(args), stream);
  if (!scratch) return false;
  uint16_t* activations = static_cast<uint16_t*>(scratch);
  // Grouping pays once tokens start to share experts, or are enough to fill the GPU with tiles.
  const bool is_sparse =
      args.tokens == 1 || (args.tokens <= 4 && args.tokens * args.top_k * 2 <= args.experts);
  if (is_sparse || !start_on_hopper<T>(args, activations, stream)) {
    experts_gemv::start<T>(args, activations, stream);
  }
  if (!args.scratch) cudaFreeAsync(scratch, stream);
  return true;
}

#else

size_t scratch_bytes(const Experts&) { return 0; }

template <class T>
static bool start_tuned(const Experts&, cudaStream_t) {
  return false;
}

#endif

template <class T>
static void start_experts(const Experts& args, cudaStream_t stream) {
  if (!start_tuned<T>(args, stream)) experts_portable::start<T>(args, stream);
}

Status launch(const Experts& args, Stream stream) {
  constexpr int64_t kLimit = 1 << 28;
  const int64_t sizes[] = {args.hidden, args.experts, args.inner, args.top_k};
  for (const int64_t size : sizes) {
    if (size < 1 || size > kLimit) return kBadArgument;
  }
  if (args.tokens < 0 || args.tokens > (INT32_MAX - kLimit) / args.top_k || args.hidden % 8 ||
      args.inner % 8 || (args.dtype != kFp16 && args.dtype != kBf16)) {
    return kBadArgument;
  }
  if (args.tokens == 0) return kOk;
  const void* matrices[] = {args.x, args.w13, args.w2, args.out};
  for (const void* matrix : matrices) {
    if (!matrix || !is_aligned(matrix)) return kBadArgument;
  }
  if (!args.weights || !args.ids || !is_aligned(args.scratch)) return kBadArgument;
  return on_stream(stream, [&](cudaStream_t on) {
    args.dtype == kBf16 ? start_experts<Bf16>(args, on) : start_experts<Fp16>(args, on);
  });
}

}  // namespace kernsmith
