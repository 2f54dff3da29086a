/* Holds a kernel to the answers that runtime/known_answers.py has worked out, on a CPU or a GPU. */
#include <stdlib.h>
#include <string.h>

#include "entry.h"

#define TRY(call) (status = status ? status : (call))

/* `known` is a series of lists, each after its length in words. */
typedef struct { int64_t count; const int64_t *items; } List;
static List next_list(const int64_t **known) {
  List list = {**known, *known + 1};
  return *known += 1 + list.count, list;
}

static int on_host(char **data, int64_t bytes) {
  return (*data = malloc(bytes)) ? 0 : fmm_fail(NO_MEMORY, "there is no memory to check the kernel in");
}
static int host_copy(void *to, const void *from, int64_t bytes, void *stream) { return memcpy(to, from, bytes), 0; }
const Memory fmm_host_memory = {on_host, free, host_copy, host_copy};

/* `pattern` is a number of bytes, and those bytes. The array repeats them. */
static int fill(const Memory *memory, const int64_t *pattern, const Array *array, void *stream) {
  char *bytes;
  int status = on_host(&bytes, array->bytes);
  for (int64_t at = 0, size = pattern[0]; !status && at < array->bytes; at += size)
    memcpy(bytes + at, pattern + 1, array->bytes - at < size ? array->bytes - at : size);
  TRY(memory->upload(array->data, bytes, array->bytes, stream));
  return free(bytes), status;
}

/* An element's bits as an integer that rises with its value. NaN lies beyond either end. Only int8 is no float. */
static int32_t ordered(const char *y, int64_t size, int64_t at) {
  int32_t bits = size == 1 ? ((int8_t *)y)[at] : size == 2 ? ((int16_t *)y)[at] : ((int32_t *)y)[at];
  return size > 1 && bits < 0 ? -(bits & INT32_MAX >> (32 - 8 * size)) : bits;
}

static int compare(const Signature *signature, const char *y, int64_t m, List rows, List columns, const int32_t *bounds) {
  for (const int64_t *row = rows.items; row < rows.items + rows.count && *row < m; row++)
    for (const int64_t *column = columns.items; column < columns.items + columns.count; column++, bounds += 2) {
      int32_t found = ordered(y, signature->parameters[signature->y].alignment, *row * signature->n + *column);
      if (found < bounds[0] || found > bounds[1])
        return fmm_fail(WRONG_ANSWER, "its kernel gave a wrong answer at y[%ld, %ld], with m=%ld", *row, *column, m);
    }
  return 0;
}

int fmm_check_answers(const Kernel *kernel, const int64_t *known, const Memory *memory, void *stream) {
  const Signature *signature = kernel->signature;
  List heights = next_list(&known), rows = next_list(&known), columns = next_list(&known), bounds = next_list(&known);
  Call call = {heights.items[heights.count - 1], 1};
  Array workspace = {NULL, fmm_workspace_size(kernel, &call), kernel->device, true}, *y = &call.arrays[signature->y];
  int status = memory->allocate(&workspace.data, workspace.bytes + 1);
  int count = signature->y + 1; /* the entry finds room for gathered arrays itself */
  while (count < signature->count && signature->parameters[count].role == RESULT) count++;
  for (int i = 0; i < count && !status; i++) {
    Array *array = &call.arrays[i];
    *array = (Array){NULL, fmm_bytes(&signature->parameters[i], &call), kernel->device, true};
    if (array->bytes) status = memory->allocate(&array->data, array->bytes);
  }
  char *found = NULL;
  TRY(on_host(&found, y->bytes));
  for (int64_t h = 0; h < heights.count && !status; h++) {
    for (Array *array = call.arrays; array < y; array++) { /* at the first call, they still have their full size */
      List pattern = array->data ? next_list(&known) : (List){0};
      if (pattern.count) TRY(fill(memory, pattern.items, array, stream));
    }
    call.m = heights.items[h];
    for (int i = 0; i < count; i++) call.arrays[i].bytes = fmm_bytes(&signature->parameters[i], &call);
    TRY(fill(memory, (const int64_t[]){8, -1}, y, stream));
    TRY(fmm_enter(kernel, &call, &workspace, stream));
    TRY(memory->download(found, y->data, y->bytes, stream));
    TRY(compare(signature, found, call.m, rows, columns, (const int32_t *)bounds.items));
  }
  for (int i = 0; i < count; i++)
    if (call.arrays[i].data) memory->release(call.arrays[i].data);
  if (workspace.data) memory->release(workspace.data);
  return free(found), status;
}
