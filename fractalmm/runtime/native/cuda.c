/* NVIDIA's driver: its GPUs, and loading a kernel on one, where it must give known answers before it is used. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "entry.h"

enum { MEMORY_TYPE = 2, DEVICE_MEMORY = 2, DEVICE_ORDINAL = 9, MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };
enum { MOST_SHARED_BYTES = 97, DYNAMIC_SHARED_BYTES = 8, MOST_THREADS = 0, RELAXED_CAPTURE = 2, NON_BLOCKING = 1 };
enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100 };

typedef int64_t Word;
typedef int (*Driver)(Word, Word, Word, Word);
static void *_Atomic driver;
static _Atomic Driver pointer_attribute, push_context, pop_context;

/* Every argument that the driver takes here travels in one register, and it ignores those that it has no use for. */
#define WORDS(a, b, c, d, ...) (Word)(a), (Word)(b), (Word)(c), (Word)(d)
#define CALL(function, ...) (function)(WORDS(__VA_ARGS__, 0, 0, 0, 0))
#define CU(name, ...) CALL((Driver)dlsym(driver, name), __VA_ARGS__)
#define TRY(name, ...) (status = status ? status : explained(name, CU(name, __VA_ARGS__)))

static bool open_driver(void) {
  void *found = driver ? NULL : dlopen("libcuda.so.1", RTLD_NOW);
  if (!found) return driver;
  pointer_attribute = dlsym(found, "cuPointerGetAttribute");
  push_context = dlsym(found, "cuCtxPushCurrent_v2");
  pop_context = dlsym(found, "cuCtxPopCurrent_v2");
  return driver = found;
}

static int explained(const char *activity, int error) {
  const char *text = NULL;
  if (!error) return 0;
  CU("cuGetErrorString", error, &text);
  int status = error == OUT_OF_MEMORY ? NO_MEMORY : FRACTALMM_ERR_RUNTIME_ERROR;
  return fmm_fail(status, "on the GPU, %s failed: %s (CUDA error %d)", activity, text ? text : "", error);
}

int fmm_push_context(const Kernel *kernel) { return explained("cuCtxPushCurrent", CALL(push_context, kernel->context)); }
int fmm_pop_context(int launch_status) { return CALL(pop_context, &(void *){NULL}), explained("a launch", launch_status); }

int fmm_describe_gpu(int ordinal, Gpu *gpu) {
  if (!open_driver()) return fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "NVIDIA's driver is not installed (%s)", dlerror());
  int device = 0, major = 0, minor = 0, status = CU("cuInit", 0);
  if (status == NO_DEVICE) return fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "NVIDIA's driver did not start: it found no GPU");
  status = explained("cuInit", status), gpu->ordinal = ordinal < 0 ? 0 : ordinal;
  void *context = NULL;
  if (ordinal < 0 && !CU("cuCtxGetCurrent", &context) && context) CU("cuCtxGetDevice", &gpu->ordinal);
  TRY("cuDeviceGet", &device, gpu->ordinal), TRY("cuDeviceGetName", gpu->name, sizeof gpu->name, device);
  TRY("cuDeviceGetAttribute", &major, MAJOR, device), TRY("cuDeviceGetAttribute", &minor, MINOR, device);
  TRY("cuDeviceGetAttribute", &gpu->multiprocessors, MULTIPROCESSORS, device);
  TRY("cuDeviceGetAttribute", &gpu->shared_bytes, MOST_SHARED_BYTES, device);
  return gpu->capability = 10 * major + minor, status;
}

int fmm_device_of(const void *address) {
  static _Atomic bool has_looked;
  int type = 0, device = ON_CPU;
  if (!has_looked) open_driver(), has_looked = true;
  /* The driver refuses host memory, and every address until the caller has started it. */
  if (driver && !CALL(pointer_attribute, &type, MEMORY_TYPE, address) && type == DEVICE_MEMORY)
    CALL(pointer_attribute, &device, DEVICE_ORDINAL, address);
  return device;
}

static int allocate(char **data, int64_t bytes) { return explained("cuMemAlloc_v2", CU("cuMemAlloc_v2", data, bytes)); }
static void release(void *data) { CU("cuMemFree_v2", data); }

static int copy(const char *function, void *to, const void *from, int64_t bytes, void *stream) {
  int status = 0;
  return TRY(function, to, from, bytes, stream), TRY("cuStreamSynchronize", stream);
}
static int upload(void *to, const void *from, int64_t bytes, void *stream) { return copy("cuMemcpyHtoDAsync_v2", to, from, bytes, stream); }
static int download(void *to, const void *from, int64_t bytes, void *stream) { return copy("cuMemcpyDtoHAsync_v2", to, from, bytes, stream); }
static const Memory on_gpu = {allocate, release, upload, download};

/* A cluster stays within a group of multiprocessors, and the groups' sizes differ from one chip to the next. */
static int count_clusters(void *function, unsigned shared_bytes, int32_t *counts) {
  unsigned threads = 0;
  int status = 0;
  TRY("cuFuncGetAttribute", &threads, MOST_THREADS, function);
  for (unsigned size = 1; size <= LARGEST_CLUSTER; size++) {
    config how = {{size, 1, 1}, {threads, 1, 1}, shared_bytes, NULL, &(attribute){CLUSTER_DIMENSION, {size, 1, 1}}, 1};
    TRY("cuOccupancyMaxActiveClusters", &counts[size - 1], function, &how);
  }
  return status;
}

/* Within the GPU's context. */
static int load(Kernel *kernel, const Gpu *gpu, const void *fatbin, const char *kernels, const int64_t *known) {
  void *module = NULL, *stream = NULL, **functions = kernel->launcher.kernels = calloc(strlen(kernels), sizeof(void *));
  int32_t(*clusters)[LARGEST_CLUSTER] = kernel->launcher.clusters = calloc(strlen(kernels), sizeof *clusters);
  char name[64];
  int shared_bytes, length, status = functions && clusters ? 0 : fmm_fail(NO_MEMORY, "there is no memory to load the kernel in");
  TRY("cuModuleLoadData", &module, fatbin);
  for (; !status && sscanf(kernels, "%63s %d%n", name, &shared_bytes, &length) == 2; kernels += length, functions++) {
    TRY("cuModuleGetFunction", functions, module, name), TRY("cuFuncSetAttribute", *functions, DYNAMIC_SHARED_BYTES, shared_bytes);
    if (!status && gpu->capability == 90) status = count_clusters(*functions, shared_bytes, *clusters++);
  }
  if (!TRY("cuStreamCreate", &stream, NON_BLOCKING))
    status = fmm_check_answers(kernel, known, &on_gpu, stream), CU("cuStreamDestroy_v2", stream);
  if (status && module) CU("cuModuleUnload", module);
  if (status) free(kernel->launcher.kernels), free(kernel->launcher.clusters);
  return status;
}

int fmm_load_on_gpu(Kernel *kernel, int ordinal, const void *fatbin, const char *kernels, const int64_t *known) {
  Gpu gpu;
  int device, mode = RELAXED_CAPTURE, status = fmm_describe_gpu(ordinal, &gpu);
  TRY("cuDeviceGet", &device, ordinal), TRY("cuDevicePrimaryCtxRetain", &kernel->context, device);
  if (status || (status = fmm_push_context(kernel))) return status;
  kernel->device = ordinal;
  kernel->launcher = (launcher){
      .launch = dlsym(driver, "cuLaunchKernel"),        .copy = dlsym(driver, "cuMemcpyDtoDAsync_v2"),
      .launch_with = dlsym(driver, "cuLaunchKernelEx"), .encode_map = dlsym(driver, "cuTensorMapEncodeTiled"),
      .multiprocessors = gpu.multiprocessors};
  CU("cuThreadExchangeStreamCaptureMode", &mode); /* the caller may be capturing a graph */
  if (*kernels) status = load(kernel, &gpu, fatbin, kernels, known);
  CU("cuThreadExchangeStreamCaptureMode", &mode), fmm_pop_context(0);
  return status;
}
