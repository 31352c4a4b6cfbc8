// Factor 2: MoE experts.
#include "../../kernels/csrc/experts.cu"
#include "ex_engine.h"

// aux: unused, W13, W2, weights, ids. dims: T, H, E, I, K; optionally 0 for fp16 or 1 for bf16;
// and optionally 1 for int64 ids.
static int run_experts(void* output, const void* input, const void* aux[], int n_aux,
                       const int64_t dims[], int n_dims, void* stream) {
  if (!aux || n_aux < 5 || !dims || n_dims < 5) return EX_BAD_ARGUMENT;
  const int64_t dtype = n_dims > 5 ? dims[5] : 0;
  if (dtype != kernsmith::kFp16 && dtype != kernsmith::kBf16) return EX_BAD_ARGUMENT;
  kernsmith::Experts args = {};
  args.x = static_cast<const uint16_t*>(input);
  args.w13 = static_cast<const uint16_t*>(aux[1]);
  args.w2 = static_cast<const uint16_t*>(aux[2]);
  args.weights = static_cast<const float*>(aux[3]);
  args.ids = aux[4];
  args.wide_ids = n_dims > 6 && dims[6] == 1;
  args.out = static_cast<uint16_t*>(output);
  args.tokens = dims[0];
  args.hidden = dims[1];
  args.experts = dims[2];
  args.inner = dims[3];
  args.top_k = dims[4];
  args.dtype = kernsmith::Dtype(dtype);
  return kernsmith::launch(args, {stream});
}

// The kernels choose their launch from each call's shape, so `tuning` only describes a typical one.
ex_factor_t* ex_get_factor(const ex_hardware_t*) {
  using namespace kernsmith::experts_portable;
  static ex_factor_t factor = {EX_FACTOR_MOE_FUSED_GEMM, "moe_fused_gemm", "1.0",
                               {kThreads, 8, 8, 0, kGroups, 1}, run_experts, nullptr};
  return &factor;
}
