#include "loader.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MEMORY_TYPE = 2, DEVICE_MEMORY = 2, DEVICE_ORDINAL = 9, MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };
enum { DYNAMIC_SHARED_BYTES = 8, RELAXED_CAPTURE = 2, NON_BLOCKING = 1, OUT_OF_MEMORY = 2, WRONG = -1, UNFIT = -2 };

typedef int64_t Word;
typedef int (*Driver)(Word, Word, Word, Word);
typedef int (*Entry)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

static void *driver;
static Driver pointer_attribute, push_context, pop_context;
static pthread_once_t opened = PTHREAD_ONCE_INIT;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

/* Every argument that the driver takes here travels in one register, and it ignores those that it has no use for. */
#define WORDS(a, b, c, d, ...) (Word)(a), (Word)(b), (Word)(c), (Word)(d)
#define CALL(function, ...) (function)(WORDS(__VA_ARGS__, 0, 0, 0, 0))
#define CU(name, ...) CALL((Driver)dlsym(driver, name), __VA_ARGS__)
#define TRY(name, ...) (status = status ? status : CU(name, __VA_ARGS__))

static void open_driver(void) {
  if (!(driver = dlopen("libcuda.so.1", RTLD_NOW))) return;
  pointer_attribute = dlsym(driver, "cuPointerGetAttribute");
  push_context = dlsym(driver, "cuCtxPushCurrent_v2"), pop_context = dlsym(driver, "cuCtxPopCurrent_v2");
}

int fmm_device_of(const GpuOperator *op, const void *const *arrays, size_t count) {
  if (!op->variants || (pthread_once(&opened, open_driver), !driver)) return ON_CPU;
  int found = ON_CPU, seen = 0;
  for (size_t i = 0; i < count; i++) {
    int type = 0, device = ON_CPU;
    if (!arrays[i]) continue;
    /* It refuses host memory, and every address until the caller has started it. */
    if (!CALL(pointer_attribute, &type, MEMORY_TYPE, arrays[i]) && type == DEVICE_MEMORY)
      CALL(pointer_attribute, &device, DEVICE_ORDINAL, arrays[i]);
    if ((seen++ && device != found) || device >= MOST_GPUS || (device != ON_CPU && (uintptr_t)arrays[i] % 16)) return MISPLACED;
    found = device;
  }
  return found;
}

static int explained(int status, char *message) {
  const char *text = status == WRONG ? "its kernel gave a wrong answer" : "the package has no kernel that it runs";
  if (status > 0) CU("cuGetErrorString", status, &text);
  if (status) snprintf(message, MESSAGE_BYTES, "on the GPU: %s", text ? text : "an unknown error");
  return status;
}

int fmm_gpu_run(const Loaded *loaded, int64_t *a, int count, void *stream, char *message) {
  launcher own = loaded->launcher;
  void *popped;
  own.stream = stream, a[count] = (Word)&own;
  if (!(own.status = CALL(push_context, loaded->context))) {
    ((Entry)loaded->variant.run)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15]);
    CALL(pop_context, &popped);
  }
  return explained(own.status, message);
}

/* An element's bits as an integer that rises with its value. NaN lies beyond either end. */
static int32_t ordered(const KnownAnswers *known, const char *y, int64_t at) {
  int32_t bits = known->y_bytes == 1 ? ((int8_t *)y)[at] : known->y_bytes == 2 ? ((int16_t *)y)[at] : ((int32_t *)y)[at];
  return known->y_is_float && bits < 0 ? -(bits & INT32_MAX >> (32 - 8 * known->y_bytes)) : bits;
}

static int upload(const Input *input, Word *place, void *stream) {
  char *bytes = malloc(input->bytes);
  int status = bytes ? 0 : OUT_OF_MEMORY;
  for (int64_t at = 0; bytes && at < input->bytes; at += input->pattern_bytes)
    memcpy(bytes + at, input->pattern, input->bytes - at < input->pattern_bytes ? input->bytes - at : input->pattern_bytes);
  TRY("cuMemAlloc_v2", place, input->bytes), TRY("cuMemcpyHtoDAsync_v2", *place, bytes, input->bytes, stream);
  TRY("cuStreamSynchronize", stream);
  return free(bytes), status;
}

static int check(const Loaded *loaded, const KnownAnswers *known, void *stream, char *message) {
  Word arguments[ENTRY_ARGUMENTS] = {1}, most = 0, size; /* a collective has one rank */
  int first = known->collective ? 5 : 1, count = first, status = 0;
  for (const Input *input = known->inputs; input->bytes && !status; input++) status = upload(input, &arguments[count++], stream);
  for (const int64_t *rows = known->rows; *rows; rows++) most = *rows;
  char *y = malloc(most * known->n * known->y_bytes + 1);
  loaded->variant.workspace(most, &size), status = y ? status : OUT_OF_MEMORY;
  TRY("cuMemAlloc_v2", &arguments[count], most * known->n * known->y_bytes + 1), TRY("cuMemAlloc_v2", &arguments[count + 1], size + 1);
  for (const int64_t *rows = known->rows; *rows && !status; rows++) {
    arguments[known->collective] = *rows, size = *rows * known->n * known->y_bytes;
    if (!TRY("cuMemsetD8Async", arguments[count], 0xFF, size, stream)) status = fmm_gpu_run(loaded, arguments, count + 2, stream, message);
    TRY("cuMemcpyDtoHAsync_v2", y, arguments[count], size, stream), TRY("cuStreamSynchronize", stream);
    for (const Point *point = known->points; point < known->points + known->count && !status; point++) {
      int32_t found = point->row < *rows ? ordered(known, y, point->row * known->n + point->column) : point->low;
      if (found < point->low || found > point->high) status = WRONG;
    }
  }
  for (int i = first; i < count + 2; i++)
    if (arguments[i]) CU("cuMemFree_v2", arguments[i]);
  return free(y), status;
}

/* Within the GPU's context. */
static int load(Loaded *loaded, const GpuVariant *variant, const KnownAnswers *known, char *message) {
  void *library = dlopen(variant->library, RTLD_NOW), *module = NULL, *stream = NULL;
  int count = 0, status = 0;
  while (variant->kernels[count].name) count++;
  if (!library) return UNFIT;
  if (!(loaded->launcher.kernels = realloc(loaded->launcher.kernels, (count + 1) * sizeof(void *)))) return OUT_OF_MEMORY;
  loaded->variant = (Variant){NULL, dlsym(library, "kernel_workspace"), (Any)dlsym(library, "kernel_at")};
  if (count) TRY("cuModuleLoadData", &module, dlsym(library, "kernel_image"));
  for (int i = 0; i < count; i++) {
    TRY("cuModuleGetFunction", &loaded->launcher.kernels[i], module, variant->kernels[i].name);
    TRY("cuFuncSetAttribute", loaded->launcher.kernels[i], DYNAMIC_SHARED_BYTES, variant->kernels[i].shared_bytes);
  }
  if (count && !TRY("cuStreamCreate", &stream, NON_BLOCKING))
    status = check(loaded, known, stream, message), CU("cuStreamDestroy_v2", stream);
  if (status && module) CU("cuModuleUnload", module);
  return status;
}

static Loaded *first_sound(const GpuOperator *op, int ordinal, char *message) {
  Loaded *loaded = calloc(1, sizeof *loaded);
  int device, major, minor, mode = RELAXED_CAPTURE, status = loaded ? 0 : OUT_OF_MEMORY;
  TRY("cuDeviceGet", &device, ordinal), TRY("cuDevicePrimaryCtxRetain", &loaded->context, device);
  TRY("cuDeviceGetAttribute", &major, MAJOR, device), TRY("cuDeviceGetAttribute", &minor, MINOR, device);
  TRY("cuDeviceGetAttribute", &loaded->launcher.multiprocessors, MULTIPROCESSORS, device);
  if (!TRY("cuCtxPushCurrent_v2", loaded->context)) {
    launcher *l = &loaded->launcher;
    l->launch = dlsym(driver, "cuLaunchKernel"), l->copy = dlsym(driver, "cuMemcpyDtoDAsync_v2");
    l->launch_with = dlsym(driver, "cuLaunchKernelEx"), l->encode_map = dlsym(driver, "cuTensorMapEncodeTiled");
    CU("cuThreadExchangeStreamCaptureMode", &mode); /* the caller may be capturing a graph */
    status = UNFIT;
    for (const GpuVariant *each = op->variants; each->library && status && status != OUT_OF_MEMORY; each++)
      if (each->least_capability <= 10 * major + minor && 10 * major + minor <= each->most_capability)
        status = load(loaded, each, &op->known, message);
    CU("cuThreadExchangeStreamCaptureMode", &mode), CALL(pop_context, &(void *){NULL});
  }
  if (!explained(status, message)) return loaded;
  if (loaded) free(loaded->launcher.kernels);
  return free(loaded), NULL;
}

const Variant *fmm_gpu_variant(GpuOperator *op, int device, char *message) {
  if (!op->loaded[device]) {
    pthread_mutex_lock(&loading);
    if (!op->loaded[device]) op->loaded[device] = first_sound(op, device, message);
    pthread_mutex_unlock(&loading);
  }
  return (const Variant *)op->loaded[device];
}

const Loaded *fmm_loaded(const GpuOperator *op, const void *variant) {
  for (int device = 0; op->variants && variant && device < MOST_GPUS; device++)
    if (op->loaded[device] == variant) return variant;
  return NULL;
}
