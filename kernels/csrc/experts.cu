// MoE experts: check the arguments, and choose among the kernels.
#include "experts_portable.cuh"
#if KERNSMITH_TUNED
#include "experts_gemv.cuh"
#include "experts_hopper.cuh"
#include "experts_mma.cuh"
#include "experts_sort.cuh"
#include "scratch.cuh"
#endif

namespace kernsmith {

#if KERNSMITH_TUNED

using experts_sort::Order;
using experts_sort::Run;

static size_t runs_bytes(const Experts& args) {
  return experts_sort::run_count(args, experts_mma::Narrow::kTokens) * sizeof(Run);
}

// The scratch holds activations (pairs, I), results (pairs, H), then the sort's runs and rows.
size_t scratch_bytes(const Experts& args) {
  const size_t pairs = args.tokens * args.top_k;
  return pairs * (args.inner + args.hidden) * 2 + runs_bytes(args) +
         (2 * pairs + args.experts + 1) * sizeof(int);
}

// A sort of the (token, expert) pairs, two grouped products, and a sum.
template <class T>
class Grouped {
 public:
  Grouped(const Experts& args, uint16_t* activations, cudaStream_t stream)
      : args_(args), stream_(stream) {
    const int experts = args.experts, hidden = args.hidden, inner = args.inner;
    const int64_t pairs = args.tokens * args.top_k;
    uint16_t* results = activations + pairs * inner;
    runs_ = reinterpret_cast<Run*>(results + pairs * hidden);
    int* indices = reinterpret_cast<int*>(runs_ + runs_bytes(args) / sizeof(Run));
    order_ = {indices + 2 * pairs, indices, indices + pairs};
    up_ = {args.w13, args.x, activations, order_.starts, order_.tokens,
           experts,  inner,  hidden,      true};
    down_ = {args.w2, activations, results, order_.starts, nullptr, experts, hidden, inner, false};
  }

  // False if this GPU has the code for none of them.
  bool start() {
    const int64_t each = args_.tokens * args_.top_k / args_.experts;
    if (each <= 16 && with_mma<experts_mma::Narrow>()) return true;
    if (with_wgmma()) return true;
    return each <= 48 ? with_mma<experts_mma::Narrow>() : with_mma<experts_mma::Wide>();
  }

 private:
  bool with_wgmma() {
    using namespace experts_hopper;
    CUtensorMap w13, w2;
    if (args_.experts * (2 * args_.inner + args_.hidden) > INT32_MAX || !is_ready<T>() ||
        !describe_matrix(w13, args_.w13, args_.experts * 2 * args_.inner, args_.hidden, kBoxRows) ||
        !describe_matrix(w2, args_.w2, args_.experts * args_.hidden, args_.inner, kBoxRows)) {
      return false;
    }
    return around(
        [&](const Product& p) { experts_hopper::start<T>(p.gated ? w13 : w2, p, stream_); });
  }

  template <class Layout>
  bool with_mma() {
    using namespace experts_mma;
    const int runs = experts_sort::run_count(args_, Layout::kTokens);
    if (blocks<Layout>(up_, runs) > INT32_MAX || blocks<Layout>(down_, runs) > INT32_MAX ||
        !is_ready<T, Layout>()) {
      return false;
    }
    order_.runs = runs_, order_.longest_run = Layout::kTokens;
    return around(
        [&](const Product& p) { experts_mma::start<T, Layout>(p, runs_, runs, stream_); });
  }

  template <class Multiply>
  bool around(Multiply multiply) {
    using namespace experts_sort;
    const dim3 by_token(args_.tokens, ceil_div(args_.hidden / 8, kSumThreads));
    start_kernel(sort, {dim3(args_.experts), kSortThreads}, stream_, args_, order_);
    multiply(up_);
    multiply(down_);
    start_kernel(sum<T>, {by_token, kSumThreads}, stream_, args_, order_, down_.out);
    return true;
  }

  const Experts& args_;
  cudaStream_t stream_;
  Order order_;
  Run* runs_;
  Product up_, down_;
};

template <class T>
static bool start_tuned(const Experts& args, cudaStream_t stream) {
  if (!experts_gemv::takes(args)) return false;
  void* scratch = args.scratch ? args.scratch : allocate_scratch(scratch_bytes(args), stream);
  if (!scratch) return false;
  uint16_t* activations = static_cast<uint16_t*>(scratch);
  // Grouping pays once tokens start to share experts, or are enough to fill the GPU with tiles.
  const bool is_sparse =
      args.tokens == 1 || (args.tokens <= 4 && args.tokens * args.top_k * 2 <= args.experts);
  if (is_sparse || !Grouped<T>(args, activations, stream).start()) {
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
