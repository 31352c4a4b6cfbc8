#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "ex_engine.h"

static int is_id(int id) { return id >= 0 && id < EX_FACTOR_COUNT; }

static void unload(ex_registry_t* registry, int id) {
  if (!registry->handles[id]) return;
  dlclose(registry->handles[id]);
  registry->handles[id] = NULL;
  registry->factors[id] = NULL;
  registry->loaded_count--;
}

int ex_registry_init(ex_registry_t* registry, const ex_hardware_t* hardware) {
  if (!registry) return EX_BAD_ARGUMENT;
  ex_registry_t fresh = {0};
  if (hardware) fresh.hardware = *hardware;
  *registry = fresh;
  return EX_OK;
}

int ex_registry_load(ex_registry_t* registry, int id, const char* path) {
  if (!registry || !is_id(id) || !path) return EX_BAD_ARGUMENT;
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    fprintf(stderr, "ex_registry: %s\n", dlerror());
    return EX_NOT_LOADED;
  }
  ex_factor_t* (*get_factor)(const ex_hardware_t*);
  *(void**)&get_factor = dlsym(handle, "ex_get_factor");
  ex_factor_t* factor = get_factor ? get_factor(&registry->hardware) : NULL;
  if (!factor || factor->factor_id != id || !(factor->kernel || factor->kernel_fallback)) {
    fprintf(stderr, "ex_registry: %s does not provide factor %d\n", path, id);
    dlclose(handle);
    return EX_NOT_LOADED;
  }
  unload(registry, id);
  registry->handles[id] = handle;
  registry->factors[id] = factor;
  registry->loaded_count++;
  return EX_OK;
}

int ex_registry_load_dir(ex_registry_t* registry, const char* folder) {
  if (!registry || !folder) return EX_BAD_ARGUMENT;
  int loaded = 0;
  for (int id = 0; id < EX_FACTOR_COUNT; id++) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/ex_factor_%d.so", folder, id);
    if (length < 0 || length >= (int)sizeof path) return EX_BAD_ARGUMENT;
    loaded += access(path, F_OK) == 0 && ex_registry_load(registry, id, path) == EX_OK;
  }
  return loaded;
}

int ex_dispatch(const ex_registry_t* registry, int id, void* output, const void* input,
                const void* aux[], int n_aux, const int64_t dims[], int n_dims, void* stream) {
  if (!registry || !is_id(id)) return EX_BAD_ARGUMENT;
  const ex_factor_t* factor = registry->factors[id];
  int status = EX_NOT_LOADED;
  if (factor && factor->kernel) {
    status = factor->kernel(output, input, aux, n_aux, dims, n_dims, stream);
  }
  if (status < 0 && factor && factor->kernel_fallback) {
    status = factor->kernel_fallback(output, input, aux, n_aux, dims, n_dims, stream);
  }
  return status;
}

void ex_registry_destroy(ex_registry_t* registry) {
  for (int id = 0; registry && id < EX_FACTOR_COUNT; id++) unload(registry, id);
}
