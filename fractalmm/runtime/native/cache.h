/* The cache from a call's key to its kernel, and what Python's and PyTorch's calls share.

   Which operator some arguments belong to follows from their dtypes, shapes, strides and devices, and from a text that
   says the rest. The rules in Python work that out once for each such key. */
#include "entry.h"

enum { MOST_KEY_WORDS = 256, MOST_AXES = 64 };
enum { FROM_NUMPY = 1, FROM_TORCH, FROM_PYTHON };

/* It is never freed, since a thread without the GIL may be using it. */
typedef struct {
  Kernel kernel;
  Signature signature;
  void *owner, *dtype; /* Python's: the Entry, and y's dtype */
  char dtype_name[24];
  uint64_t facts;          /* a collective's: a digest of what the ranks must share */
  int64_t overlap_from;    /* and the rows from which it may travel in chunks */
  _Atomic int torch_dtype; /* plus 1, once it is known */
} Entry;

/* An array as its library describes it. Strides count units of `stride_bytes`. */
typedef struct {
  char *data;
  int library, device;
  bool writable;
  int64_t dtype, itemsize, axes, stride_bytes;
  const int64_t *shape, *strides;
} View;

typedef struct {
  Call call;
  int count, library;
  bool any_rows;                  /* whether the key leaves out how many rows the first array has */
  int64_t dtype, axes, shape[MOST_AXES]; /* of the first array */
  size_t words;                   /* over the most, if the key is too long to keep */
  uint64_t key[MOST_KEY_WORDS];
} Arguments;

void fmm_begin(Arguments *arguments, bool any_rows);
void fmm_add_text(Arguments *arguments, const char *text, size_t length);
/* A null `view` is an array that is left out. */
void fmm_add_array(Arguments *arguments, const View *view);
Array fmm_array_of(const View *view);
uint64_t fmm_hash(const Arguments *arguments);

/* It also counts the rows. Null if the key is new, or if `fmm_check` refuses these arrays as they are. */
Entry *fmm_find(Arguments *arguments);
void fmm_remember(const Arguments *arguments, Entry *entry);
void fmm_forget(void);
/* For a new array, of which each page is about to be written. */
void fmm_ask_for_huge_pages(const Array *array);

/* torch.c. A tensor is an AtenTensorHandle. */
bool fmm_open_torch(void);
void fmm_register_torch_op(const char *name);
bool fmm_torch_is_differentiating(void);
bool fmm_view_of_tensor(void *object, bool written, View *view);
/* That of y, or with a null `entry` bytes. */
int fmm_torch_dtype(Entry *entry);
/* As a Python object, or null if that fails. */
void *fmm_new_tensor(int dtype, int device, int64_t axes, const int64_t *shape, Array *array);
void *fmm_torch_stream(int device);

/* python.c. It takes the GIL, and gives y; or null, with the reason. */
void *fmm_call_through_python(const char *form, void *const *tensors, int count);
void *fmm_tensor_to_python(void *tensor), *fmm_tensor_from_python(void *object);
