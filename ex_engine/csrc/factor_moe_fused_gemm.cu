// Factor 2: MoE experts.
#include "../../kernels/csrc/experts.cu"
#include "ex_engine.h"

static kernsmith::Experts with_sizes(const int64_t dims[]) {
  kernsmith::Experts args = {};
  args.tokens = dims[0];
  args.hidden = dims[1];
  args.experts = dims[2];
  args.inner = dims[3];
  args.top_k = dims[4];
  return args;
}

// aux: unused, W13, W2, weights, ids, and optionally scratch. dims: T, H, E, I, K; optionally 0 for
// fp16 or 1 for bf16; then 1 for int64 ids; then the scratch's size.
static int run_experts(void* output, const void* input, const void* aux[], int n_aux,
                       const int64_t dims[], int n_dims, void* stream) {
  if (!aux || n_aux < 5 || !dims || n_dims < 5) return EX_BAD_ARGUMENT;
  const int64_t dtype = n_dims > 5 ? dims[5] : 0;
  if (dtype != kernsmith::kFp16 && dtype != kernsmith::kBf16) return EX_BAD_ARGUMENT;
  kernsmith::Experts args = with_sizes(dims);
  args.x = static_cast<const uint16_t*>(input);
  args.w13 = static_cast<const uint16_t*>(aux[1]);
  args.w2 = static_cast<const uint16_t*>(aux[2]);
  args.weights = static_cast<const float*>(aux[3]);
  args.ids = aux[4];
  args.wide_ids = n_dims > 6 && dims[6] == 1;
  args.out = static_cast<uint16_t*>(output);
  args.dtype = kernsmith::Dtype(dtype);
  if (n_aux > 5 && n_dims > 7) {
    if (dims[7] < 0) return EX_BAD_ARGUMENT;
    args.scratch = const_cast<void*>(aux[5]);
    args.scratch_size = dims[7];
  }
  return kernsmith::launch(args, {stream});
}

size_t ex_factor_scratch_bytes(const int64_t dims[], int n_dims) {
  return dims && n_dims >= 5 ? kernsmith::scratch_bytes(with_sizes(dims)) : 0;
}

const char* ex_factor_error() { return kernsmith::last_error(); }

// The kernels choose their launch from each call's shape, so `tuning` only describes a typical one.
ex_factor_t* ex_get_factor(const ex_hardware_t*) {
  using namespace kernsmith::experts_portable;
  static ex_factor_t factor = {EX_FACTOR_MOE_FUSED_GEMM, "moe_fused_gemm", "1.0",
                               {kThreads, 8, 8, 0, kGroups, 1}, run_experts, nullptr};
  return &factor;
}
