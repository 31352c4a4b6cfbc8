// MoE routing: the K largest logits of each row, and the softmax over those alone. That equals a
// full softmax rescaled to sum to 1, without the other exponentials.
#include "routing_rounds.cuh"
#if KERNSMITH_TUNED
#include "routing_network.cuh"
#endif

namespace kernsmith {
namespace routing {

struct Kernel {
  void (*function)(Routing);
  int lanes;
};

template <int Lanes, int Held>
static Kernel rounds() {
  return {top_k_softmax<Lanes, Held>, Lanes};
}

#if KERNSMITH_TUNED
template <int Lanes, int Held, int Top>
static Kernel network() {
  return {sorted_top_k_softmax<Lanes, Held, Top>, Lanes};
}
#endif

// Few lanes a row spend the fewest instructions, and many lanes finish a short batch soonest.
static Kernel choose(const Routing& args) {
  const int experts = args.experts;
  const bool is_long = args.tokens > 2048;
#if KERNSMITH_TUNED
  if (is_long && experts % 4 == 0 && is_aligned(args.logits)) {
    if (args.top_k <= 2 && experts <= 8) return network<2, 4, 2>();
    if (args.top_k <= 8 && experts <= 32) return network<4, 8, 8>();
    if (args.top_k <= 8 && experts <= 64) return network<4, 16, 8>();
    if (args.top_k <= 8 && experts <= 128) return network<8, 16, 8>();
    if (args.top_k <= 8 && experts <= 256) return network<8, 32, 8>();
    if (args.top_k <= 16 && experts > 128 && experts <= 512) return network<16, 32, 16>();
  }
#endif
  if (experts <= 64) return is_long ? rounds<8, 8>() : rounds<32, 2>();
  if (experts <= 128) return is_long ? rounds<8, 16>() : rounds<32, 4>();
  if (experts <= 256) return rounds<32, 8>();
  return experts <= 512 ? rounds<32, 16>() : rounds<32, 32>();
}

}  // namespace routing

Status launch(const Routing& args, Stream stream) {
  if (args.tokens < 0 || args.tokens > INT32_MAX || args.experts > kMaxExperts || args.top_k < 1 ||
      args.top_k > kMaxTopK || args.top_k > args.experts ||
      (args.source_rows && args.tokens * args.top_k > INT32_MAX)) {
    return kBadArgument;
  }
  if (args.tokens == 0) return kOk;
  if (!args.logits || !args.weights || !args.ids) return kBadArgument;
  return on_stream(stream, [&](cudaStream_t on) {
    const routing::Kernel kernel = routing::choose(args);
    const dim3 blocks(ceil_div(args.tokens, routing::kThreads / kernel.lanes));
    start_kernel(kernel.function, {blocks, routing::kThreads}, on, args);
    return kOk;
  });
}

}  // namespace kernsmith
