/* The EX engine: a registry of GPU kernels ("factors"), each in a library of its own. */
#ifndef EX_ENGINE_H
#define EX_ENGINE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { EX_FACTOR_MOE_TOPK_SOFTMAX = 0, EX_FACTOR_MOE_FUSED_GEMM = 2, EX_FACTOR_COUNT = 9 };

enum {
  EX_OK = 0,
  EX_BAD_ARGUMENT = -1,
  EX_LAUNCH_FAILED = -2,
  EX_NOT_LOADED = -3, /* No such factor in the registry, or the file is not that factor. */
  EX_NO_SCRATCH = -4, /* The GPU has no room for a factor's scratch, or the caller's is too small. */
};

typedef struct {
  int sm_major, sm_minor, sm_count;
  int max_threads_per_sm, shared_mem_per_sm, l2_cache_size, memory_bus_width;
  float memory_bandwidth;
} ex_hardware_t;

typedef struct {
  int threads_per_block, items_per_thread, vec_size, shared_mem_bytes, num_warps, num_stages;
} ex_tuning_t;

/* Returns 0, or a negative number with nothing launched. It never waits for the GPU. */
typedef int (*ex_kernel_fn_t)(void* output, const void* input, const void* aux[], int n_aux,
                              const int64_t dims[], int n_dims, void* stream);

typedef struct {
  int factor_id;
  const char* name;
  const char* version;
  ex_tuning_t tuning;
  ex_kernel_fn_t kernel;
  ex_kernel_fn_t kernel_fallback; /* Tried if `kernel` fails. May be null. */
} ex_factor_t;

typedef struct {
  ex_factor_t* factors[EX_FACTOR_COUNT];
  void* handles[EX_FACTOR_COUNT];
  ex_hardware_t hardware;
  int loaded_count;
} ex_registry_t;

/* Exported by each ex_factor_<id>.so. Needs no GPU. */
ex_factor_t* ex_get_factor(const ex_hardware_t* hardware);
/* A factor may export these too. The registry's ex_last_error and ex_scratch_bytes call them. */
const char* ex_factor_error(void);
size_t ex_factor_scratch_bytes(const int64_t dims[], int n_dims);

/* Exported by ex_factor_0.so. */
int ex_dispatch_moe_topk_softmax(float* weights, int32_t* ids, const float* logits, int tokens,
                                 int experts, int top_k, void* stream);

/* Exported by libex_registry.so. `hardware` may be null. */
int ex_registry_init(ex_registry_t* registry, const ex_hardware_t* hardware);
/* Replaces a factor that is already loaded, but only if the new one loads. */
int ex_registry_load(ex_registry_t* registry, int id, const char* path);
/* Loads each ex_factor_<id>.so in the folder, and returns how many it loaded. */
int ex_registry_load_dir(ex_registry_t* registry, const char* folder);
int ex_dispatch(const ex_registry_t* registry, int id, void* output, const void* input,
                const void* aux[], int n_aux, const int64_t dims[], int n_dims, void* stream);
void ex_registry_destroy(ex_registry_t* registry);
/* The GPU memory that a factor needs for a call with these dims, or 0. Factor 2 takes it as aux[5],
 * starting on 16 bytes, with its size as dims[7]. With less, it works in batches. With none, it
 * allocates its own. Two calls that may run at once need one each. */
size_t ex_scratch_bytes(const ex_registry_t* registry, int id, const int64_t dims[], int n_dims);
/* A few words for any status. */
const char* ex_status_text(int status);
/* Why this thread's last call of the registry failed, in CUDA's or the loader's own words. */
const char* ex_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
