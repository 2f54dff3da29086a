/* A wire that an object in Python serves, and Python's signals for a wait that is in C. */
#include "exchange.h"
#include "limited_api.h"

/* Whether there is an exception. The exchange keeps the first, for its caller to raise. */
static bool caught(Exchange *e) {
  PyObject *error = PyErr_GetRaisedException();
  if (e->error) Py_DecRef(error);
  else e->error = error;
  return error;
}

bool fmm_interrupted(Exchange *e) {
  PyGILState_STATE state = PyGILState_Ensure();
  bool interrupted = PyErr_CheckSignals() && caught(e);
  return PyGILState_Release(state), interrupted;
}

/* It ends a call of Python's that gave a number, or raised. */
static int64_t answer(Exchange *e, PyGILState_STATE state, PyObject *result) {
  int64_t number = result ? PyLong_AsLongLong(result) : (caught(e), -1);
  return Py_DecRef(result), PyGILState_Release(state), number;
}

static int post(Exchange *e, bool sending, int peer, void *data, int64_t bytes, int64_t *request) {
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *memory = PyMemoryView_FromMemory(data, bytes, PyBUF_WRITE);
  *request = answer(e, state, PyObject_CallMethod((PyObject *)e->wire.words[0], "post", "iiN", sending, peer, memory));
  return *request < 0;
}

static int wait_for(Exchange *e, int64_t request, double seconds) {
  PyGILState_STATE state = PyGILState_Ensure();
  int64_t ending = answer(e, state, PyObject_CallMethod((PyObject *)e->wire.words[0], "wait", "Ld", request, seconds));
  return ending < 0 ? INTERRUPTED : ending;
}

const Wire fmm_python_wire = {post, wait_for};
