/* What TVM's generated code expects of TVM's runtime. With these it needs none, and from C no tvm-ffi either.
   They are hidden, or tvm-ffi's loader would point the first back at TVM's own pool. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#pragma GCC visibility push(hidden)

extern __attribute__((visibility("default"))) int fmm_launch();
void *__TVMBackendParallelLaunch = fmm_launch;

/* Only the probes of tuning/measure.py call it, and then tvm-ffi is loaded. */
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  void (*raise)(const char *, const char **, int32_t) = dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStrParts");
  raise(kind, parts, count);
}
