#include <dlfcn.h>
#include <elf.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "ex_engine.h"

static _Thread_local char last_error[PATH_MAX + 512];

__attribute__((format(printf, 2, 3))) static int fail(int status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return status;
}

static int bad_argument(void) { return fail(EX_BAD_ARGUMENT, "%s", ex_status_text(EX_BAD_ARGUMENT)); }

const char* ex_last_error(void) { return last_error; }

const char* ex_status_text(int status) {
  switch (status) {
    case EX_OK:
      return "success";
    case EX_BAD_ARGUMENT:
      return "a size or an id is out of range, or a pointer is null or doesn't start on 16 bytes";
    case EX_LAUNCH_FAILED:
      return "the kernel didn't launch";
    case EX_NOT_LOADED:
      return "the factor is not loaded";
    case EX_NO_SCRATCH:
      return "there is too little scratch memory";
    default:
      return "a status of the factor's own";
  }
}

static int is_id(int id) { return id >= 0 && id < EX_FACTOR_COUNT; }

static void unload(ex_registry_t* registry, int id) {
  if (!registry->handles[id]) return;
  dlclose(registry->handles[id]);
  registry->handles[id] = NULL;
  registry->factors[id] = NULL;
  registry->loaded_count--;
}

int ex_registry_init(ex_registry_t* registry, const ex_hardware_t* hardware) {
  if (!registry) return bad_argument();
  ex_registry_t fresh = {0};
  if (hardware) fresh.hardware = *hardware;
  *registry = fresh;
  return EX_OK;
}

/* dlopen maps such a file, and the process then dies of SIGBUS. The section table comes last. */
static int is_cut_short(const char* path) {
  FILE* file = fopen(path, "rb");
  if (!file) return 0;
  Elf64_Ehdr header;
  int is_elf = fread(&header, sizeof header, 1, file) == 1 && !memcmp(header.e_ident, ELFMAG, SELFMAG);
  fseek(file, 0, SEEK_END);
  Elf64_Off size = (Elf64_Off)ftell(file);
  fclose(file);
  return is_elf && size < header.e_shoff + (Elf64_Off)header.e_shnum * header.e_shentsize;
}

int ex_registry_load(ex_registry_t* registry, int id, const char* path) {
  if (!registry || !is_id(id) || !path) return bad_argument();
  if (is_cut_short(path)) return fail(EX_NOT_LOADED, "%s is cut short: copy it again", path);
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!handle) return fail(EX_NOT_LOADED, "%s", dlerror());
  ex_factor_t* (*get_factor)(const ex_hardware_t*);
  *(void**)&get_factor = dlsym(handle, "ex_get_factor");
  ex_factor_t* factor = get_factor ? get_factor(&registry->hardware) : NULL;
  if (!factor || factor->factor_id != id || !(factor->kernel || factor->kernel_fallback)) {
    dlclose(handle);
    return fail(EX_NOT_LOADED, "%s does not provide factor %d", path, id);
  }
  unload(registry, id);
  registry->handles[id] = handle;
  registry->factors[id] = factor;
  registry->loaded_count++;
  return EX_OK;
}

int ex_registry_load_dir(ex_registry_t* registry, const char* folder) {
  if (!registry || !folder) return bad_argument();
  int loaded = 0;
  for (int id = 0; id < EX_FACTOR_COUNT; id++) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/ex_factor_%d.so", folder, id);
    if (length < 0 || length >= (int)sizeof path) return bad_argument();
    struct stat entry;
    if (lstat(path, &entry) != 0) continue;
    if (ex_registry_load(registry, id, path) == EX_OK) {
      loaded++;
    } else { /* A count can't tell the caller of this. */
      fprintf(stderr, "ex_registry: %s\n", last_error);
    }
  }
  return loaded;
}

int ex_dispatch(const ex_registry_t* registry, int id, void* output, const void* input,
                const void* aux[], int n_aux, const int64_t dims[], int n_dims, void* stream) {
  if (!registry || !is_id(id)) return bad_argument();
  const ex_factor_t* factor = registry->factors[id];
  int status = EX_NOT_LOADED;
  if (factor && factor->kernel) {
    status = factor->kernel(output, input, aux, n_aux, dims, n_dims, stream);
  }
  if (status < 0 && factor && factor->kernel_fallback) {
    status = factor->kernel_fallback(output, input, aux, n_aux, dims, n_dims, stream);
  }
  if (status >= 0) return status;
  const char* (*factor_error)(void) = NULL;
  if (registry->handles[id] && (status == EX_LAUNCH_FAILED || status == EX_NO_SCRATCH)) {
    *(void**)&factor_error = dlsym(registry->handles[id], "ex_factor_error");
  }
  return fail(status, "%s", factor_error ? factor_error() : ex_status_text(status));
}

size_t ex_scratch_bytes(const ex_registry_t* registry, int id, const int64_t dims[], int n_dims) {
  size_t (*scratch_bytes)(const int64_t*, int) = NULL;
  if (registry && is_id(id) && registry->handles[id]) {
    *(void**)&scratch_bytes = dlsym(registry->handles[id], "ex_factor_scratch_bytes");
  }
  return scratch_bytes ? scratch_bytes(dims, n_dims) : 0;
}

void ex_registry_destroy(ex_registry_t* registry) {
  for (int id = 0; registry && id < EX_FACTOR_COUNT; id++) unload(registry, id);
}
