// Factor 0: MoE routing.
#include "../../kernels/csrc/routing.cu"
#include "ex_engine.h"

// output: weights. input: logits. aux: ids, and optionally source rows. dims: T, E, K, and
// optionally the type of the logits: 0 for float32, 1 for fp16 or 2 for bf16.
static int route(void* output, const void* input, const void* aux[], int n_aux,
                 const int64_t dims[], int n_dims, void* stream) {
  if (!aux || n_aux < 1 || !dims || n_dims < 3) return EX_BAD_ARGUMENT;
  const int64_t type = n_dims > 3 ? dims[3] : 0;
  if (type < 0 || type > 2) return EX_BAD_ARGUMENT;
  const kernsmith::Dtype dtypes[] = {kernsmith::kFp32, kernsmith::kFp16, kernsmith::kBf16};
  const auto written = [](const void* to) { return static_cast<int32_t*>(const_cast<void*>(to)); };
  const kernsmith::Routing args = {input,
                                   static_cast<float*>(output),
                                   written(aux[0]),
                                   n_aux > 1 ? written(aux[1]) : nullptr,
                                   dims[0],
                                   dims[1],
                                   dims[2],
                                   dtypes[type]};
  return kernsmith::launch(args, {stream});
}

int ex_dispatch_moe_topk_softmax(float* weights, int32_t* ids, const float* logits, int tokens,
                                 int experts, int top_k, void* stream) {
  const kernsmith::Routing args = {logits, weights, ids, nullptr, tokens, experts, top_k};
  return kernsmith::launch(args, {stream});
}

const char* ex_factor_error() { return kernsmith::last_error(); }

// The kernels choose their launch from each call's shape, so `tuning` only describes a typical one.
ex_factor_t* ex_get_factor(const ex_hardware_t*) {
  constexpr int threads = kernsmith::routing::kThreads;
  static ex_factor_t factor = {EX_FACTOR_MOE_TOPK_SOFTMAX, "moe_topk_softmax", "1.0",
                               {threads, 8, 1, 0, threads / kernsmith::kGroup, 1}, route, nullptr};
  return &factor;
}
