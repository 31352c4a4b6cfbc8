/* One MoE layer through the EX engine, checked against the CPU. It needs only build_ex's output:
 *
 *     cc moe.c -I"$OUT" -L"$OUT" -Wl,-rpath,"$OUT" -lex_registry -ldl -lm -o moe && ./moe "$OUT"
 *
 * It takes its GPU memory from the driver, so no toolkit is needed. Your program may use cudaMalloc.
 */
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ex_engine.h"

enum { TOKENS = 40, HIDDEN = 64, EXPERTS = 8, INNER = 32, TOP_K = 2 };

static int (*gpu_allocate)(void** memory, size_t bytes);
static int (*gpu_copy)(void* to, const void* from, size_t bytes);

static void require(int holds, const char* problem) {
  if (holds) return;
  fprintf(stderr, "error: %s\n", problem);
  exit(1);
}

static void start_gpu(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  require(driver != NULL, "this machine has no NVIDIA driver");
  int (*init)(unsigned) = dlsym(driver, "cuInit");
  int (*retain)(void**, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
  int (*set_current)(void*) = dlsym(driver, "cuCtxSetCurrent");
  void* context = NULL;
  require(!init(0) && !retain(&context, 0) && !set_current(context), "no GPU can be used");
  gpu_allocate = dlsym(driver, "cuMemAlloc_v2");
  gpu_copy = dlsym(driver, "cuMemcpy");
}

/* GPU memory with a copy of `data`, unless that is null. */
static void* on_gpu(const void* data, size_t bytes) {
  void* memory = NULL;
  require(!gpu_allocate(&memory, bytes), "the GPU is out of memory");
  require(!data || !gpu_copy(memory, data, bytes), "a copy to the GPU has failed");
  return memory;
}

static float widened(uint16_t bf16) {
  const uint32_t bits = (uint32_t)bf16 << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void fill(uint16_t* bf16, size_t count, float scale) {
  for (size_t i = 0; i < count; i++) {
    const float value = scale * (2.0f * rand() / RAND_MAX - 1);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bf16[i] = bits >> 16;
  }
}

static float dot(const uint16_t* left, const uint16_t* right) {
  float sum = 0;
  for (int h = 0; h < HIDDEN; h++) sum += widened(left[h]) * widened(right[h]);
  return sum;
}

static float logits[TOKENS][EXPERTS];
static uint16_t x[TOKENS][HIDDEN], out[TOKENS][HIDDEN];
static uint16_t w13[EXPERTS][2 * INNER][HIDDEN], w2[EXPERTS][HIDDEN][INNER];

/* The same layer for one token, on the CPU. */
static void expected(int token, float result[HIDDEN]) {
  const float* row = logits[token];
  int best[TOP_K] = {0, -1};
  for (int e = 1; e < EXPERTS; e++) best[0] = row[e] > row[best[0]] ? e : best[0];
  for (int e = 0; e < EXPERTS; e++) {
    if (e != best[0] && (best[1] < 0 || row[e] > row[best[1]])) best[1] = e;
  }
  for (int k = 0; k < TOP_K; k++) {
    const float weight = expf(row[best[k]]) / (expf(row[best[0]]) + expf(row[best[1]]));
    for (int i = 0; i < INNER; i++) {
      const float gate = dot(w13[best[k]][i], x[token]);
      const float value = gate / (1 + expf(-gate)) * dot(w13[best[k]][INNER + i], x[token]);
      for (int h = 0; h < HIDDEN; h++) result[h] += weight * value * widened(w2[best[k]][h][i]);
    }
  }
}

static float relative_error(void) {
  float difference = 0, total = 0;
  for (int token = 0; token < TOKENS; token++) {
    float wanted[HIDDEN] = {0};
    expected(token, wanted);
    for (int h = 0; h < HIDDEN; h++) {
      difference += powf(widened(out[token][h]) - wanted[h], 2);
      total += powf(wanted[h], 2);
    }
  }
  return sqrtf(difference / total);
}

int main(int count, char** words) {
  require(count == 2, "name the folder that build_ex has filled");
  ex_registry_t registry;
  ex_registry_init(&registry, NULL);
  require(ex_registry_load_dir(&registry, words[1]) == 2, "both factors must load");
  int64_t dims[] = {TOKENS, HIDDEN, EXPERTS, INNER, TOP_K, 1 /* bf16 */, 0 /* int32 ids */, 0};
  dims[7] = ex_scratch_bytes(&registry, EX_FACTOR_MOE_FUSED_GEMM, dims, 7);
  printf("The experts need %lld bytes of scratch.\n", (long long)dims[7]);

  for (int i = 0; i < TOKENS * EXPERTS; i++) logits[i / EXPERTS][i % EXPERTS] = 4.0f * rand() / RAND_MAX;
  fill(&x[0][0], sizeof x / 2, 1);
  fill(&w13[0][0][0], sizeof w13 / 2, 0.25f);
  fill(&w2[0][0][0], sizeof w2 / 2, 0.25f);

  start_gpu();
  void* weights = on_gpu(NULL, TOKENS * TOP_K * sizeof(float));
  const void* ids = on_gpu(NULL, TOKENS * TOP_K * sizeof(int32_t));
  const int64_t routing_dims[] = {TOKENS, EXPERTS, TOP_K};
  int status = ex_dispatch(&registry, EX_FACTOR_MOE_TOPK_SOFTMAX, weights,
                           on_gpu(logits, sizeof logits), &ids, 1, routing_dims, 3, NULL);
  require(status == EX_OK, ex_last_error());

  void* result = on_gpu(NULL, sizeof out);
  void* scratch = dims[7] ? on_gpu(NULL, dims[7]) : NULL;
  const void* aux[] = {NULL, on_gpu(w13, sizeof w13), on_gpu(w2, sizeof w2), weights, ids, scratch};
  status = ex_dispatch(&registry, EX_FACTOR_MOE_FUSED_GEMM, result, on_gpu(x, sizeof x), aux, 6, dims,
                       8, NULL);
  require(status == EX_OK, ex_last_error());

  require(!gpu_copy(out, result, sizeof out), "a kernel has failed");
  printf("The relative error is %.4f.\n", relative_error());
  require(relative_error() < 0.01f, "the result is wrong");
  ex_registry_destroy(&registry);
  return 0;
}
