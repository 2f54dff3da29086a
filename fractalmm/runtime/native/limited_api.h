/* What the runtime needs of CPython's stable ABI. With these it builds without Python's headers, for any architecture. */
#ifndef Py_PYTHON_H
#include <sys/types.h>
typedef struct _object PyObject;
typedef struct _ts PyThreadState;
typedef ssize_t Py_ssize_t;
typedef int PyGILState_STATE;
typedef struct { const char *ml_name; PyObject *(*ml_meth)(PyObject *, PyObject *); int ml_flags; const char *ml_doc; } PyMethodDef;
typedef struct {
  void *buf;
  PyObject *obj;
  Py_ssize_t len, itemsize;
  int readonly, ndim;
  char *format;
  Py_ssize_t *shape, *strides, *suboffsets;
  void *internal;
} Py_buffer;
extern PyObject _Py_NoneStruct;
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
#define Py_None (&_Py_NoneStruct)
#define METH_VARARGS 0x0001
#define METH_FASTCALL 0x0080
#define PyBUF_STRIDES 0x0018
#define PyBUF_WRITE 0x200
#endif

void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyErr_Clear(void), PyBuffer_Release(Py_buffer *);
void PyEval_RestoreThread(PyThreadState *), PyGILState_Release(PyGILState_STATE);
PyThreadState *PyEval_SaveThread(void);
PyGILState_STATE PyGILState_Ensure(void);
PyObject *PyErr_Occurred(void), *PyObject_Type(PyObject *), *PyObject_GetAttr(PyObject *, PyObject *);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...), *PyObject_CallMethod(PyObject *, const char *, const char *, ...);
PyObject *PyDict_GetItem(PyObject *, PyObject *), *Py_BuildValue(const char *, ...), *PyUnicode_InternFromString(const char *);
PyObject *PyTuple_New(Py_ssize_t), *PyTuple_GetItem(PyObject *, Py_ssize_t), *PyLong_FromLongLong(long long);
int PyTuple_SetItem(PyObject *, Py_ssize_t, PyObject *), PyArg_ParseTuple(PyObject *, const char *, ...);
int PyObject_GetBuffer(PyObject *, Py_buffer *, int), PyObject_IsTrue(PyObject *);
Py_ssize_t PyTuple_Size(PyObject *);
long long PyLong_AsLongLong(PyObject *);
PyObject *PyCapsule_New(void *, const char *, void (*)(PyObject *)), *PyMemoryView_FromMemory(char *, Py_ssize_t, int);
void *PyCapsule_GetPointer(PyObject *, const char *);
PyObject *PyErr_GetRaisedException(void);
int PyErr_CheckSignals(void);
double PyFloat_AsDouble(PyObject *);
const char *PyUnicode_AsUTF8AndSize(PyObject *, Py_ssize_t *);
