/* PyTorch's tensors, and the kernel of our native ops, through its stable C interface. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "cache.h"

#define ABI_VERSION (2ULL << 56 | 16ULL << 48)
typedef void *Tensor;

/* They are looked up only once PyTorch has been imported. Most give 0 for success. */
#define FUNCTIONS(F)                                                                                          \
  F(int32_t, aoti_torch_get_dim, Tensor, int64_t *)                                                           \
  F(int32_t, aoti_torch_get_sizes, Tensor, int64_t **)                                                        \
  F(int32_t, aoti_torch_get_strides, Tensor, int64_t **)                                                      \
  F(int32_t, aoti_torch_get_dtype, Tensor, int32_t *)                                                         \
  F(int32_t, aoti_torch_get_layout, Tensor, int32_t *)                                                        \
  F(int32_t, aoti_torch_get_device_type, Tensor, int32_t *)                                                   \
  F(int32_t, aoti_torch_get_device_index, Tensor, int32_t *)                                                  \
  F(int32_t, aoti_torch_get_storage_offset, Tensor, int64_t *)                                                \
  F(int32_t, aoti_torch_get_storage_size, Tensor, int64_t *)                                                  \
  F(int32_t, torch_has_storage, Tensor, bool *)                                                               \
  F(int32_t, torch_is_neg, Tensor, bool *)                                                                    \
  F(int32_t, torch_get_const_data_ptr, Tensor, const void **)                                                 \
  F(int32_t, torch_get_mutable_data_ptr, Tensor, void **)                                                     \
  F(int32_t, aoti_torch_empty_strided, int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, Tensor *) \
  F(int32_t, aoti_torch_delete_tensor_object, Tensor)                                                         \
  F(int32_t, torch_tensor_from_pyobject, void *, Tensor *)                                                    \
  F(int32_t, torch_tensor_to_pyobject, Tensor, void *, void **)                                               \
  F(int32_t, torch_string_c_str, void *, const char **)                                                       \
  F(int32_t, torch_delete_string, void *)                                                                     \
  F(int32_t, torch_delete_stable_ivalue, uint64_t *)                                                          \
  F(int32_t, aoti_torch_library_init_impl, const char *, const char *, const char *, uint32_t, void **)       \
  F(int32_t, torch_library_impl, void *, const char *, void (*)(uint64_t *, uint64_t, uint64_t), uint64_t)    \
  F(void, aoti_torch_check, bool, const char *, const char *, uint32_t, const char *)                         \
  F(size_t, aoti_torch_dtype_element_size, int32_t)                                                           \
  F(bool, aoti_torch_grad_mode_is_enabled, void)                                                              \
  F(int32_t, aoti_torch_layout_strided, void)                                                                 \
  F(int32_t, aoti_torch_device_type_cpu, void)                                                                \
  F(int32_t, aoti_torch_device_type_cuda, void)
#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
#define LOOK_UP(result, name, ...) &&(name = dlsym(library, #name))
FUNCTIONS(DECLARE)
static void *library;
static int32_t (*current_stream)(int32_t, void **);

bool fmm_open_torch(void) {
  void *for_gpus = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  current_stream = for_gpus ? dlsym(for_gpus, "aoti_torch_get_current_cuda_stream") : NULL;
  return (library = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD)) FUNCTIONS(LOOK_UP);
}

bool fmm_torch_is_differentiating(void) { return aoti_torch_grad_mode_is_enabled(); }

void *fmm_torch_stream(int device) {
  void *stream = NULL;
  if (device != ON_CPU) current_stream(device, &stream);
  return stream;
}

/* False unless it is dense, and its storage holds its values as they are. */
static bool view_of(Tensor t, bool written, View *v) {
  int32_t layout, dtype, type;
  int64_t first, stored;
  bool has_storage, negated;
  if (aoti_torch_get_layout(t, &layout) || layout != aoti_torch_layout_strided() || torch_has_storage(t, &has_storage) ||
      !has_storage || torch_is_neg(t, &negated) || negated || aoti_torch_get_device_type(t, &type))
    return false;
  *v = (View){.library = FROM_TORCH, .device = ON_CPU, .writable = written};
  if (type != aoti_torch_device_type_cpu() &&
      (type != aoti_torch_device_type_cuda() || !current_stream || aoti_torch_get_device_index(t, &v->device)))
    return false;
  if (aoti_torch_get_dim(t, &v->axes) || v->axes > MOST_AXES || aoti_torch_get_sizes(t, (int64_t **)&v->shape) ||
      aoti_torch_get_strides(t, (int64_t **)&v->strides) || aoti_torch_get_dtype(t, &dtype) ||
      aoti_torch_get_storage_offset(t, &first) || aoti_torch_get_storage_size(t, &stored))
    return false;
  v->dtype = dtype, v->itemsize = v->stride_bytes = aoti_torch_dtype_element_size(dtype);
  int64_t bytes = fmm_array_of(v).bytes;
  if (bytes && (!stored || first * v->itemsize + bytes > stored)) return false; /* it has been freed, or cut short */
  return !(written ? torch_get_mutable_data_ptr(t, (void **)&v->data) : torch_get_const_data_ptr(t, (const void **)&v->data));
}

int fmm_torch_dtype(Entry *entry) {
  int dtype = entry ? entry->torch_dtype - 1 : -1;
  if (dtype < 0) {
    char name[64];
    snprintf(name, sizeof name, "aoti_torch_dtype_%s", entry ? entry->dtype_name : "uint8");
    dtype = ((int32_t (*)(void))dlsym(library, name))();
    if (entry) entry->torch_dtype = dtype + 1;
  }
  return dtype;
}

static Tensor empty(int dtype, int device, int64_t axes, const int64_t *shape, Array *array) {
  int64_t strides[MOST_AXES], elements = 1;
  for (int64_t axis = axes; axis-- > 0; elements *= shape[axis]) strides[axis] = elements;
  Tensor t;
  int32_t type = device == ON_CPU ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  if (aoti_torch_empty_strided(axes, shape, strides, dtype, type, device, &t)) return NULL;
  *array = (Array){NULL, elements * aoti_torch_dtype_element_size(dtype), device, true};
  if (torch_get_mutable_data_ptr(t, (void **)&array->data)) return aoti_torch_delete_tensor_object(t), NULL;
  return fmm_ask_for_huge_pages(array), t;
}

void *fmm_tensor_to_python(Tensor t) {
  void *object;
  return torch_tensor_to_pyobject(t, NULL, &object) ? NULL : object;
}

Tensor fmm_tensor_from_python(void *object) {
  Tensor t;
  return torch_tensor_from_pyobject(object, &t) ? NULL : t;
}

/* The view lasts as long as the object does. */
bool fmm_view_of_tensor(void *object, bool written, View *view) {
  Tensor t = fmm_tensor_from_python(object);
  bool readable = t && view_of(t, written, view);
  if (t) aoti_torch_delete_tensor_object(t);
  return readable;
}

void *fmm_new_tensor(int dtype, int device, int64_t axes, const int64_t *shape, Array *array) {
  Tensor t = empty(dtype, device, axes, shape, array);
  void *object = t ? fmm_tensor_to_python(t) : NULL;
  if (t) aoti_torch_delete_tensor_object(t);
  return object;
}

/* Null if it is for Python to make this call, or to say what is wrong with it. */
static Tensor call(const char *form, Tensor const *tensors, int count) {
  Arguments a;
  View view;
  fmm_begin(&a, true), fmm_add_text(&a, "", 0), fmm_add_text(&a, form, strlen(form));
  for (int i = 0; i <= count; i++) {
    bool given = i < count && tensors[i];
    if (given && !view_of(tensors[i], false, &view)) return NULL;
    fmm_add_array(&a, given ? &view : NULL);
  }
  Entry *entry = fmm_find(&a);
  if (!entry) return NULL;
  int device = entry->kernel.device;
  int64_t size = device == ON_CPU ? 0 : fmm_workspace_size(&entry->kernel, &a.call);
  Array workspace;
  a.shape[a.axes - 1] = entry->signature.n;
  Tensor y = empty(fmm_torch_dtype(entry), device, a.axes, a.shape, &a.call.arrays[count]);
  Tensor pooled = size ? empty(fmm_torch_dtype(NULL), device, 1, &size, &workspace) : NULL;
  if (y && fmm_enter(&entry->kernel, &a.call, pooled ? &workspace : NULL, fmm_torch_stream(device)))
    aoti_torch_delete_tensor_object(y), y = NULL;
  if (pooled) aoti_torch_delete_tensor_object(pooled);
  return y;
}

/* Its schema is (Tensor? ..., str form) -> Tensor. It owns what is on the stack, and raises as PyTorch's C++ does. */
static void boxed(uint64_t *stack, uint64_t arguments, uint64_t results) {
  int count = arguments - 1;
  Tensor tensors[MOST_ARRAYS];
  const char *form;
  torch_string_c_str((void *)stack[count], &form);
  for (int i = 0; i < count; i++) tensors[i] = stack[i] ? *(Tensor *)stack[i] : NULL;
  Tensor y = call(form, tensors, count);
  if (!y) y = fmm_call_through_python(form, tensors, count);
  for (int i = 0; i < count; i++)
    if (stack[i]) aoti_torch_delete_tensor_object(tensors[i]), torch_delete_stable_ivalue((uint64_t *)stack[i]);
  torch_delete_string((void *)stack[count]);
  if (!y) aoti_torch_check(false, "fractalmm", __FILE__, __LINE__, fmm_message());
  stack[0] = (uint64_t)y;
}

void fmm_register_torch_op(const char *name) {
  for (const char **device = (const char *[]){"CPU", "CUDA", NULL}; *device; device++) {
    void *kernels;
    if (!aoti_torch_library_init_impl("fractalmm", *device, __FILE__, __LINE__, &kernels))
      torch_library_impl(kernels, name, boxed, ABI_VERSION);
  }
}
