/* Python's functions for the cache and the entry. runtime/native/__init__.py says what each does. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "exchange.h"
#include "limited_api.h"

static PyObject *hooks, *ndarray, *numpy_empty, *dtype_numbers, *is_watched, *tensor_types[2], *through_python, *dtype, *requires_grad;

static PyObject *none(void) { return PyErr_Occurred() ? NULL : (Py_IncRef(Py_None), Py_None); }
static PyObject *raised(PyObject *errors, int status) { return PyObject_CallMethod(errors, "__call__", "is", status, fmm_message()); }

static long long number_from(PyObject *result) {
  long long number = result ? PyLong_AsLongLong(result) : 0;
  return Py_DecRef(result), number;
}

/* `room` holds the shape and strides of a view that Python describes. */
typedef struct { View view; int64_t room[2 * MOST_AXES]; } Reading;

static bool read_numpy(PyObject *value, Reading *r) {
  Py_buffer buffer;
  PyObject *type = PyObject_GetAttr(value, dtype), *number = PyDict_GetItem(dtype_numbers, type);
  Py_DecRef(type);
  if (!number) return false;
  if (PyObject_GetBuffer(value, &buffer, PyBUF_STRIDES)) return PyErr_Clear(), false;
  r->view = (View){buffer.buf, FROM_NUMPY, ON_CPU, !buffer.readonly, PyLong_AsLongLong(number), buffer.itemsize, buffer.ndim, 1};
  for (int axis = 0; axis < buffer.ndim; axis++) r->room[axis] = buffer.shape[axis], r->room[MOST_AXES + axis] = buffer.strides[axis];
  r->view.shape = r->room, r->view.strides = r->room + MOST_AXES;
  return PyBuffer_Release(&buffer), true;
}

static bool read_tensor(PyObject *value, bool written, Reading *r) {
  PyObject *wants = fmm_torch_is_differentiating() ? PyObject_GetAttr(value, requires_grad) : NULL;
  bool refused = wants && PyObject_IsTrue(wants);
  return Py_DecRef(wants), !refused && !PyErr_Occurred() && fmm_view_of_tensor(value, written, &r->view);
}

static bool read_array(PyObject *value, bool written, Reading *r) {
  PyObject *type = PyObject_Type(value), *shape, *strides;
  Py_DecRef(type);
  if (type == ndarray) return read_numpy(value, r);
  if (type == tensor_types[0] || type == tensor_types[1]) return read_tensor(value, written, r);
  PyObject *about = PyObject_CallMethod(hooks, "describe", "(O)", value);
  View *v = &r->view;
  *v = (View){NULL, FROM_PYTHON, .writable = true, .stride_bytes = 1, r->room, r->room + MOST_AXES};
  bool readable = about && about != Py_None &&
                  PyArg_ParseTuple(about, "LiLLOO", &v->data, &v->device, &v->dtype, &v->itemsize, &shape, &strides) &&
                  (v->axes = PyTuple_Size(shape)) <= MOST_AXES;
  for (int axis = 0; readable && axis < v->axes; axis++) {
    r->room[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
    r->room[MOST_AXES + axis] = PyLong_AsLongLong(PyTuple_GetItem(strides, axis));
  }
  Py_DecRef(about);
  /* The hook may just have introduced PyTorch's types. */
  return about && (type == tensor_types[0] || type == tensor_types[1]) ? read_tensor(value, written, r) : readable;
}

/* The items of `arrays` from `first` on. Those from `results` on are written. */
static bool read_arrays(Arguments *a, PyObject *arrays, Py_ssize_t first, Py_ssize_t results) {
  Reading r;
  for (Py_ssize_t i = first, end = PyTuple_Size(arrays); i < end; i++) {
    PyObject *value = PyTuple_GetItem(arrays, i);
    if (a->count == MOST_ARRAYS || (value != Py_None && !read_array(value, i >= results, &r))) return false;
    fmm_add_array(a, value == Py_None ? NULL : &r.view);
  }
  return true;
}

static bool read_text(Arguments *a, PyObject *value) {
  Py_ssize_t length;
  const char *text = value == Py_None ? NULL : PyUnicode_AsUTF8AndSize(value, &length);
  if (text) fmm_add_text(a, text, length);
  return text;
}

static bool read_key(Arguments *a, PyObject *scope, PyObject *key) {
  Py_ssize_t last = PyTuple_Size(key) - 1;
  fmm_begin(a, PyTuple_GetItem(key, last) == Py_None);
  return read_text(a, scope) && read_text(a, PyTuple_GetItem(key, 0)) && read_arrays(a, key, 1, last);
}

/* While PyTorch watches, its tensors go to the rules every time. */
static Entry *cached(Arguments *a) {
  bool declined = a->library == FROM_TORCH && number_from(PyObject_CallFunctionObjArgs(is_watched, NULL));
  return declined || PyErr_Occurred() ? NULL : fmm_find(a);
}

/* In x's library, on its device. `type` is the dtype for NumPy, or None for bytes. */
static PyObject *new_array(const Arguments *a, PyObject *x, PyObject *type, int64_t axes, const int64_t *extents, Array *array) {
  PyObject *shape = PyTuple_New(axes), *result;
  if (!shape) return NULL;
  for (int axis = 0; axis < axes; axis++) PyTuple_SetItem(shape, axis, PyLong_FromLongLong(extents[axis]));
  if (a->library == FROM_NUMPY) result = PyObject_CallFunctionObjArgs(numpy_empty, shape, type, NULL);
  else result = PyObject_CallMethod(hooks, "empty", "OOO", x, shape, type);
  Py_DecRef(shape);
  Reading r;
  if (result && read_array(result, true, &r)) return *array = fmm_array_of(&r.view), result;
  return Py_DecRef(result), NULL;
}

/* y, or with a null `entry` bytes. */
static PyObject *empty(const Arguments *a, PyObject *x, Entry *entry, int64_t axes, const int64_t *extents, Array *array) {
  if (a->library == FROM_TORCH) return fmm_new_tensor(fmm_torch_dtype(entry), a->call.arrays[0].device, axes, extents, array);
  return new_array(a, x, entry ? entry->dtype : Py_None, axes, extents, array);
}

static PyObject *empty_like(const Arguments *a, PyObject *x, Array *array) {
  if (a->library == FROM_TORCH) return fmm_new_tensor(a->dtype, a->call.arrays[0].device, a->axes, a->shape, array);
  PyObject *type = PyObject_GetAttr(x, dtype), *result = type ? new_array(a, x, type, a->axes, a->shape, array) : NULL;
  return Py_DecRef(type), result;
}

/* The other ranks of a call, and how long to wait for them. */
typedef struct { Exchange *exchange; double seconds; } Others;
static Exchange *exchange_in(PyObject *capsule) { return capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, NULL); }

/* The GIL guards `in_use`. A second thread's call, or a signal handler's, would spoil the first one's messages. */
static int claim(Exchange *e) {
  if (e && e->in_use) return fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "comm is in use by another call. Give each thread its own");
  return e ? e->in_use = true, 0 : 0;
}

/* None if all went well; or else the exception that interrupted the call, or its outcome. */
static PyObject *ending_of(Exchange *e) {
  PyObject *error = e && e->outcome ? e->error : NULL;
  if (error) return e->error = NULL, error;
  return e && e->outcome ? PyLong_FromLongLong(e->outcome) : none();
}

/* On the current stream of x's library. Unless it is `given`, a GPU's workspace is from that library's pool, which hands
   it out again only to later work on the same stream. */
static int enter(const Entry *entry, const Arguments *a, PyObject *x, PyObject *given, Others others) {
  Reading r;
  Array workspace = {NULL};
  PyObject *pooled = NULL;
  void *stream = NULL;
  int device = entry->kernel.device;
  if (given != Py_None && read_array(given, true, &r)) workspace = fmm_array_of(&r.view);
  if (device != ON_CPU && a->call.arrays[0].device == device && !PyErr_Occurred()) {
    int64_t size = given == Py_None ? fmm_workspace_size(&entry->kernel, &a->call) : 0;
    if (size && !(pooled = empty(a, x, NULL, 1, &size, &workspace)))
      return fmm_fail(NO_MEMORY, "there is no memory for the kernel's workspace");
    stream = a->library == FROM_TORCH ? fmm_torch_stream(device) : (void *)number_from(PyObject_CallMethod(hooks, "stream", "(O)", x));
  }
  int status = FRACTALMM_ERR_RUNTIME_ERROR;
  if (!PyErr_Occurred() && !(status = claim(others.exchange))) {
    PyThreadState *thread = PyEval_SaveThread();
    const Array *own = given != Py_None || pooled ? &workspace : NULL;
    status = others.exchange ? fmm_enter_together(others.exchange, entry, a->call, own, others.seconds)
                             : fmm_enter(&entry->kernel, &a->call, own, stream);
    PyEval_RestoreThread(thread);
    if (others.exchange) others.exchange->in_use = false;
  }
  return Py_DecRef(pooled), status;
}

static PyObject *call(PyObject *self, PyObject *const *given, Py_ssize_t count) {
  Arguments a;
  bool in_two_phases = count == 4;
  Entry *entry = read_key(&a, given[0], given[1]) ? cached(&a) : NULL;
  if (!entry || (in_two_phases && (long long)fmm_hash(&a) != PyLong_AsLongLong(given[3]))) return none();
  PyObject *x = PyTuple_GetItem(given[1], 1), *y = PyTuple_GetItem(given[1], a.count);
  a.shape[a.axes - 1] = entry->signature.n;
  if (y != Py_None) Py_IncRef(y);
  else if (!(y = empty(&a, x, entry, a.axes, a.shape, &a.call.arrays[a.count - 1]))) return none();
  int status = enter(entry, &a, x, in_two_phases ? given[2] : Py_None, (Others){NULL});
  if (!status) return y;
  Py_DecRef(y);
  return PyErr_Occurred() || status != FRACTALMM_ERR_RUNTIME_ERROR ? none() : raised(self, status);
}

/* It turns x's first axis into y's. False if the ranks' shares of the rows are not whole items of that axis. */
static bool take_rows(Arguments *a, int64_t whose) {
  int64_t ranks = a->call.ranks, *first = &a->shape[0];
  if (whose == SHARE_OF_ROWS && a->axes > 2 && *first % ranks) return false;
  if (whose != OWN_ROWS) *first = whose == EVERY_RANKS_ROWS ? *first * ranks : *first / ranks + (a->call.rank < *first % ranks);
  return true;
}

static PyObject *call_together(PyObject *self, PyObject *const *given, Py_ssize_t count) {
  Arguments a;
  Others others = {exchange_in(given[2]), PyFloat_AsDouble(given[3])};
  if (!read_key(&a, given[0], given[1])) return none();
  if (others.exchange) a.call.ranks = others.exchange->size, a.call.rank = others.exchange->rank;
  Entry *entry = cached(&a);
  if (!entry || (others.exchange && (entry->kernel.device != ON_CPU || a.call.m >= entry->overlap_from))) return none();
  const Signature *signature = &entry->signature;
  Array *results = &a.call.arrays[signature->y];
  PyObject *x = PyTuple_GetItem(given[1], 1), *y = NULL, *gathered = NULL;
  bool wanted = PyObject_IsTrue(given[4]);
  if (!take_rows(&a, signature->parameters[signature->y].whose) || (wanted && a.library == FROM_PYTHON)) return none();
  gathered = wanted ? empty_like(&a, x, results + 1) : none();
  a.shape[a.axes - 1] = signature->n;
  int status = gathered && (y = empty(&a, x, entry, a.axes, a.shape, results)) ? enter(entry, &a, x, Py_None, others) : NO_MEMORY;
  if (!status) return Py_BuildValue("NNN", y, gathered, ending_of(others.exchange));
  Py_DecRef(y), Py_DecRef(gathered);
  if (others.exchange) PyErr_Clear(); /* Python will meet it again, and tell the others */
  return PyErr_Occurred() || status != FRACTALMM_ERR_RUNTIME_ERROR ? none() : raised(self, status);
}

static PyObject *find(PyObject *self, PyObject *const *given, Py_ssize_t count) {
  Arguments a;
  bool readable = read_key(&a, given[0], given[1]);
  a.call.ranks = PyLong_AsLongLong(given[2]), a.call.rank = count > 3 ? PyLong_AsLongLong(given[3]) : 0;
  Entry *entry = readable ? cached(&a) : NULL;
  if (PyErr_Occurred()) return NULL;
  long long size = entry ? fmm_workspace_size(&entry->kernel, &(Call){a.call.m * a.call.ranks, 1}) : 0;
  return Py_BuildValue("OLL", entry ? entry->owner : Py_None, size, readable ? (long long)fmm_hash(&a) : 0LL);
}

static PyObject *launch(PyObject *self, PyObject *given) {
  Arguments a;
  Entry *entry;
  PyObject *arrays, *workspace, *capsule = Py_None;
  Others others;
  Call *c = &a.call;
  fmm_begin(&a, false);
  if (!PyArg_ParseTuple(given, "LOOL|LLLLOd", &entry, &arrays, &workspace, &c->m, &c->ranks, &c->rank, &c->chunk_rows,
                        &c->transport, &capsule, &others.seconds))
    return NULL;
  others.exchange = exchange_in(capsule);
  int status = read_arrays(&a, arrays, 0, entry->signature.y) ? enter(entry, &a, PyTuple_GetItem(arrays, 0), workspace, others)
                                                              : fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "an array cannot be read");
  return PyErr_Occurred() ? NULL : status ? raised(self, status) : ending_of(others.exchange);
}

static PyObject *gather_bytes(PyObject *self, PyObject *given) {
  PyObject *capsule, *pieces;
  long long facts;
  double seconds;
  Reading r;
  if (!PyArg_ParseTuple(given, "OLdO", &capsule, &facts, &seconds, &pieces) || !read_numpy(pieces, &r)) return NULL;
  Exchange *exchange = exchange_in(capsule);
  Array array = fmm_array_of(&r.view);
  int status = claim(exchange);
  if (status) return raised(self, status);
  PyThreadState *thread = PyEval_SaveThread();
  fmm_gather_bytes(exchange, facts, seconds, &array);
  return PyEval_RestoreThread(thread), exchange->in_use = false, ending_of(exchange);
}

static PyObject *run_together(PyObject *self, PyObject *given) {
  PyObject *capsule;
  Header header = {0};
  double seconds;
  RunOnRank run;
  void *context;
  if (!PyArg_ParseTuple(given, "OLdLKK", &capsule, &header.facts, &seconds, &header.chunk_rows, &run, &context)) return NULL;
  Exchange *exchange = exchange_in(capsule);
  int status = claim(exchange);
  if (status) return raised(self, status);
  PyThreadState *thread = PyEval_SaveThread();
  status = fmm_run_together(exchange, header, seconds, run, context);
  PyEval_RestoreThread(thread), exchange->in_use = false;
  return status ? raised(self, fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "the kernel refused its arguments")) : ending_of(exchange);
}

static void close_exchange(PyObject *capsule) { fmm_free_exchange(exchange_in(capsule)); }

static PyObject *new_exchange(PyObject *self, PyObject *given) {
  int rank, size, allows_threads, by_mpi;
  int64_t w[5] = {0};
  if (!PyArg_ParseTuple(given, "iippK|KKKK", &rank, &size, &allows_threads, &by_mpi, w, w + 1, w + 2, w + 3, w + 4)) return NULL;
  Wire wire = by_mpi ? fmm_mpi_wire : fmm_python_wire;
  memcpy(wire.words, w, sizeof w);
  Exchange *exchange = fmm_new_exchange(wire, rank, size, allows_threads);
  return exchange ? PyCapsule_New(exchange, NULL, close_exchange) : raised(self, fmm_fail(NO_MEMORY, "there is no memory for messages"));
}

static PyObject *describe_exchange(PyObject *self, PyObject *given) {
  Exchange *e = exchange_in(PyTuple_GetItem(given, 0));
  return Py_BuildValue("NLdLL", PyMemoryView_FromMemory(e->faults, e->size, PyBUF_WRITE), e->header.chunk_rows, e->waited, e->messages, e->bytes);
}

static PyObject *remember(PyObject *self, PyObject *given) {
  Arguments asked, bound;
  Entry *entry;
  PyObject *scope, *key, *arrays;
  if (!PyArg_ParseTuple(given, "OOLO", &scope, &key, &entry, &arrays)) return NULL;
  fmm_begin(&bound, false);
  bool same = read_key(&asked, scope, key) && read_arrays(&bound, arrays, 0, MOST_ARRAYS) && asked.count == bound.count;
  for (int i = 0; same && i < bound.count; i++)
    same = asked.call.arrays[i].data == bound.call.arrays[i].data && asked.call.arrays[i].bytes == bound.call.arrays[i].bytes;
  if (same) fmm_remember(&asked, entry);
  return none();
}

static PyObject *workspace_size(PyObject *self, PyObject *given) {
  Entry *entry;
  Call call = {0, 1};
  if (!PyArg_ParseTuple(given, "LLL", &entry, &call.m, &call.ranks)) return NULL;
  return PyLong_FromLongLong(fmm_workspace_size(&entry->kernel, &call));
}

static PyObject *new_entry(PyObject *self, PyObject *given) {
  Entry *entry = calloc(1, sizeof *entry);
  PyObject *words;
  const char *name;
  if (!entry) return raised(self, fmm_fail(NO_MEMORY, "there is no memory to load the kernel in"));
  Kernel *kernel = &entry->kernel;
  if (!PyArg_ParseTuple(given, "OOLLOsLL", &entry->owner, &words, &kernel->workspace_size, &kernel->run, &entry->dtype, &name,
                        &entry->facts, &entry->overlap_from))
    return free(entry), NULL;
  for (size_t i = 0; i < sizeof(Signature) / 8; i++) ((int64_t *)&entry->signature)[i] = PyLong_AsLongLong(PyTuple_GetItem(words, i));
  kernel->signature = &entry->signature, kernel->device = ON_CPU;
  snprintf(entry->dtype_name, sizeof entry->dtype_name, "%s", name);
  return Py_IncRef(entry->owner), Py_IncRef(entry->dtype), PyLong_FromLongLong((long long)entry);
}

static PyObject *load_on_gpu(PyObject *self, PyObject *given) {
  Entry *entry;
  int ordinal;
  const void *fatbin, *known;
  const char *kernels;
  if (!PyArg_ParseTuple(given, "LiLsL", &entry, &ordinal, &fatbin, &kernels, &known)) return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  int status = fmm_load_on_gpu(&entry->kernel, ordinal, fatbin, kernels, known);
  PyEval_RestoreThread(thread);
  return status ? raised(self, status) : none();
}

static PyObject *check_answers(PyObject *self, PyObject *given) {
  Entry *entry;
  const void *known;
  if (!PyArg_ParseTuple(given, "LL", &entry, &known)) return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  int status = fmm_check_answers(&entry->kernel, known, &fmm_host_memory, NULL);
  PyEval_RestoreThread(thread);
  return status ? raised(self, status) : none();
}

static PyObject *describe_gpu(PyObject *self, PyObject *given) {
  Gpu gpu;
  int ordinal, status;
  if (!PyArg_ParseTuple(given, "i", &ordinal)) return NULL;
  if ((status = fmm_describe_gpu(ordinal, &gpu))) return raised(self, status);
  return Py_BuildValue("isiii", gpu.ordinal, gpu.name, gpu.capability, gpu.multiprocessors, gpu.shared_bytes);
}

static PyObject *forget(PyObject *self, PyObject *given) { return fmm_forget(), none(); }

static PyObject *open_torch(PyObject *self, PyObject *types) {
  static bool has_looked; /* a PyTorch that is too old asks at every call */
  bool opened = tensor_types[0] || (!has_looked && fmm_open_torch());
  has_looked = true;
  for (int i = 0; opened && i < 2; i++) Py_IncRef(tensor_types[i] = PyTuple_GetItem(types, i));
  return PyLong_FromLongLong(opened);
}

static PyObject *register_torch_op(PyObject *self, PyObject *given) {
  const char *name;
  if (!PyArg_ParseTuple(given, "sO", &name, &through_python)) return NULL;
  return Py_IncRef(through_python), fmm_register_torch_op(name), none();
}

void *fmm_call_through_python(const char *form, void *const *tensors, int count) {
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *objects = PyTuple_New(count);
  for (int i = 0; objects && i < count; i++) PyTuple_SetItem(objects, i, tensors[i] ? fmm_tensor_to_python(tensors[i]) : none());
  PyObject *outcome = objects ? PyObject_CallMethod(through_python, "__call__", "sO", form, objects) : NULL, *y = Py_None;
  const char *reason = "the call was interrupted";
  if (!outcome || !PyArg_ParseTuple(outcome, "Os", &y, &reason)) PyErr_Clear();
  void *tensor = y == Py_None ? NULL : fmm_tensor_from_python(y);
  fmm_fail(0, "%s", reason);
  return Py_DecRef(outcome), Py_DecRef(objects), PyGILState_Release(state), tensor;
}

#define FUNCTION(name, convention) {#name, (PyObject * (*)(PyObject *, PyObject *))(void *)name, METH_##convention}
static PyMethodDef functions[] = {
    FUNCTION(call, FASTCALL),         FUNCTION(find, FASTCALL),          FUNCTION(launch, VARARGS),
    FUNCTION(remember, VARARGS),      FUNCTION(forget, VARARGS),         FUNCTION(new_entry, VARARGS),
    FUNCTION(workspace_size, VARARGS), FUNCTION(load_on_gpu, VARARGS),   FUNCTION(describe_gpu, VARARGS),
    FUNCTION(open_torch, VARARGS),    FUNCTION(register_torch_op, VARARGS), FUNCTION(check_answers, VARARGS),
    FUNCTION(call_together, FASTCALL), FUNCTION(gather_bytes, VARARGS),  FUNCTION(new_exchange, VARARGS),
    FUNCTION(run_together, VARARGS),  FUNCTION(describe_exchange, VARARGS)};

/* Gives the functions, as a tuple. Every copy of the runtime in a process shares the first one's hooks, but has its own
   `errors`, which raises. */
__attribute__((visibility("default"))) PyObject *fmm_functions(PyObject *given, PyObject *errors) {
  if (!hooks) {
    if (!PyArg_ParseTuple(given, "OOOOO", &hooks, &ndarray, &numpy_empty, &dtype_numbers, &is_watched)) return NULL;
    Py_IncRef(given), dtype = PyUnicode_InternFromString("dtype"), requires_grad = PyUnicode_InternFromString("requires_grad");
  }
  size_t count = sizeof functions / sizeof *functions;
  PyObject *all = PyTuple_New(count);
  for (size_t i = 0; all && i < count; i++) PyTuple_SetItem(all, i, PyCFunction_NewEx(&functions[i], errors, NULL));
  return all;
}
