// MoE experts: check the arguments, and choose among the kernels.
#include "experts_portable.cuh"
#if KERNSMITH_TUNED
#include <algorithm>

#include "experts_gemv.cuh"
#include "experts_hopper.cuh"
#include "experts_mma.cuh"
#include "experts_sort.cuh"
#include "scratch.cuh"
#endif

namespace kernsmith {

static bool has_sound_sizes(const Experts& args) {
  constexpr int64_t kLimit = 1 << 28;
  const int64_t sizes[] = {args.hidden, args.experts, args.inner, args.top_k};
  for (const int64_t size : sizes) {
    if (size < 1 || size > kLimit) return false;
  }
  return args.tokens >= 0 && args.tokens <= (INT32_MAX - kLimit) / args.top_k &&
         args.hidden % 8 == 0 && args.inner % 8 == 0;
}

#if KERNSMITH_TUNED

using experts_sort::Order;
using experts_sort::Run;

static size_t runs_bytes(const Experts& args) {
  return experts_sort::run_count(args, experts_mma::Narrow::kTokens) * sizeof(Run);
}

// The scratch holds activations (pairs, I), results (pairs, H), then the sort's runs and rows.
size_t scratch_bytes(const Experts& args) {
  if (!has_sound_sizes(args)) return 0;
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

// `count` of the tokens, from `first` on.
static Experts batch_of(Experts args, int64_t first, int64_t count) {
  args.x += first * args.hidden;
  args.out += first * args.hidden;
  args.weights += first * args.top_k;
  args.ids = static_cast<const char*>(args.ids) + first * args.top_k * (args.wide_ids ? 8 : 4);
  args.tokens = count;
  return args;
}

static size_t batch_bytes(const Experts& args, int64_t tokens) {
  return scratch_bytes(batch_of(args, 0, tokens));
}

// Each batch waits for the one before it, so they can share the scratch.
template <class T>
static void start_batches(const Experts& args, int64_t tokens, void* scratch, cudaStream_t stream) {
  uint16_t* activations = static_cast<uint16_t*>(scratch);
  for (int64_t first = 0; first < args.tokens; first += tokens) {
    const Experts batch = batch_of(args, first, std::min(tokens, args.tokens - first));
    // Grouping pays once tokens start to share experts, or are enough to fill the GPU with tiles.
    const bool is_sparse =
        batch.tokens == 1 || (batch.tokens <= 4 && batch.tokens * batch.top_k * 2 <= batch.experts);
    if (is_sparse || !Grouped<T>(batch, activations, stream).start()) {
      experts_gemv::start<T>(batch, activations, stream);
    }
  }
}

static Status no_scratch(const char* reason, size_t bytes) {
  snprintf(last_error(), kErrorBytes, "%s: it needs at least %zu bytes of scratch", reason, bytes);
  return kNoScratch;
}

template <class T>
static Status start_with_callers_scratch(const Experts& args, cudaStream_t stream) {
  int64_t tokens = args.tokens;
  while (tokens > 1 && batch_bytes(args, tokens) > args.scratch_size) tokens = (tokens + 1) / 2;
  if (batch_bytes(args, tokens) > args.scratch_size) {
    return no_scratch("the scratch is too small", batch_bytes(args, 1));
  }
  start_batches<T>(args, tokens, args.scratch, stream);
  return kOk;
}

template <class T>
static Status start_with_own_scratch(const Experts& args, cudaStream_t stream) {
  // Each batch reads the weights again. Below this, that would take most of the time.
  constexpr int64_t kSmallestBatch = 1024;
  int64_t tokens = args.tokens;
  void* scratch = allocate_scratch(batch_bytes(args, tokens), stream);
  while (!scratch && tokens >= 2 * kSmallestBatch) {
    tokens = (tokens + 1) / 2;
    scratch = allocate_scratch(batch_bytes(args, tokens), stream);
  }
  if (!scratch) return no_scratch("the GPU is out of memory", batch_bytes(args, tokens));
  start_batches<T>(args, tokens, scratch, stream);
  cudaFreeAsync(scratch, stream);
  return kOk;
}

template <class T>
static Status start_experts(const Experts& args, cudaStream_t stream) {
  if (experts_gemv::takes(args) && args.scratch) return start_with_callers_scratch<T>(args, stream);
  if (experts_gemv::takes(args) && has_pools()) return start_with_own_scratch<T>(args, stream);
  static std::once_flag warned;
  std::call_once(warned, [&] {
    fprintf(stderr, "kernsmith: the experts take their portable kernel, which is far slower: %s\n",
            experts_gemv::takes(args) ? "this GPU has no memory pools, so pass a scratch"
                                      : "H or I is too large for the tuned ones");
  });
  experts_portable::start<T>(args, stream);
  return kOk;
}

#else

size_t scratch_bytes(const Experts&) { return 0; }

template <class T>
static Status start_experts(const Experts& args, cudaStream_t stream) {
  experts_portable::start<T>(args, stream);
  return kOk;
}

#endif

Status launch(const Experts& args, Stream stream) {
  if (!has_sound_sizes(args) || (args.dtype != kFp16 && args.dtype != kBf16)) return kBadArgument;
  if (args.tokens == 0) return kOk;
  const void* matrices[] = {args.x, args.w13, args.w2, args.out};
  for (const void* matrix : matrices) {
    if (!matrix || !is_aligned(matrix)) return kBadArgument;
  }
  if (!args.weights || !args.ids || !is_aligned(args.scratch)) return kBadArgument;
  return on_stream(stream, [&](cudaStream_t on) {
    return args.dtype == kBf16 ? start_experts<Bf16>(args, on) : start_experts<Fp16>(args, on);
  });
}

}  // namespace kernsmith
