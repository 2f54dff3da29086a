#define _GNU_SOURCE
#include "cache.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BUCKETS = 4096, MOST_KEYS = 4 * BUCKETS, PAGE = 4096, MAPPED_BYTES = 16 << 20 };
typedef struct Item { struct Item *next; Entry *entry; size_t words; uint64_t key[]; } Item;

static Item *buckets[BUCKETS];
static int items;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, unlock); }

void fmm_begin(Arguments *a, bool any_rows) { a->call = (Call){0, 1}, a->count = a->words = 0, a->any_rows = any_rows; }

static void add_word(Arguments *a, uint64_t word) {
  if (a->words++ < MOST_KEY_WORDS) a->key[a->words - 1] = word;
}

void fmm_add_text(Arguments *a, const char *text, size_t length) {
  size_t first = a->words + 1, words = length / 8 + 1;
  add_word(a, length), a->words += words;
  if (a->words <= MOST_KEY_WORDS) a->key[a->words - 1] = 0, memcpy(&a->key[first], text, length);
}

/* The bytes of its elements, if they lie side by side in the order of its axes; or else -1. */
static int64_t bytes_in_order(const View *v) {
  int64_t bytes = v->itemsize;
  bool in_order = true;
  for (int64_t axis = v->axes; axis-- > 0; bytes *= v->shape[axis])
    in_order &= v->shape[axis] == 1 || v->strides[axis] * v->stride_bytes == bytes;
  return in_order || !bytes ? bytes : -1;
}

/* The rules may swap the first two axes of a transposed array, and pass it as it lies. */
Array fmm_array_of(const View *v) {
  int64_t bytes = bytes_in_order(v);
  if (bytes < 0 && v->axes >= 2) {
    int64_t shape[MOST_AXES], strides[MOST_AXES];
    for (int64_t axis = 0; axis < v->axes; axis++) shape[axis] = v->shape[axis ^ (axis < 2)], strides[axis] = v->strides[axis ^ (axis < 2)];
    bytes = bytes_in_order(&(View){.itemsize = v->itemsize, v->axes, v->stride_bytes, shape, strides});
  }
  return (Array){v->data, bytes, v->device, v->writable};
}

void fmm_add_array(Arguments *a, const View *v) {
  bool first = a->count == 0;
  a->call.arrays[a->count++] = v ? fmm_array_of(v) : (Array){NULL};
  if (first) a->library = v ? v->library : 0, a->axes = v ? v->axes : 0;
  if (!v) return add_word(a, 0);
  if (first) a->dtype = v->dtype, memcpy(a->shape, v->shape, v->axes * sizeof *v->shape);
  bool any_rows = first && a->any_rows && v->axes > 1 && bytes_in_order(v) > 0;
  add_word(a, v->library | any_rows << 7 | v->axes << 8 | (uint64_t)(v->device + 1) << 16 | v->dtype << 32);
  for (int64_t axis = any_rows ? v->axes - 1 : 0; axis < v->axes; axis++)
    add_word(a, v->shape[axis]), add_word(a, any_rows ? 0 : v->strides[axis]);
}

uint64_t fmm_hash(const Arguments *a) {
  uint64_t hash = a->words;
  for (size_t i = 0; i < a->words && i < MOST_KEY_WORDS; i++) hash = (hash << 23 | hash >> 41) * 0x9E3779B97F4A7C15 + a->key[i];
  return (hash ^ hash >> 32) * 0x9E3779B97F4A7C15;
}

static Item **place_of(const Arguments *a) {
  Item **place = &buckets[fmm_hash(a) / (UINT64_MAX / BUCKETS + 1)];
  while (*place && ((*place)->words != a->words || memcmp((*place)->key, a->key, 8 * a->words))) place = &(*place)->next;
  return place;
}

Entry *fmm_find(Arguments *a) {
  lock();
  Item *item = *place_of(a);
  Entry *entry = item ? item->entry : NULL;
  unlock();
  if (!entry) return NULL;
  const Signature *signature = &entry->signature;
  a->call.m = a->call.arrays[0].bytes / signature->parameters[0].bytes;
  bool has_y = a->call.arrays[signature->y].data;
  return a->call.m > 0 && !fmm_check(signature, entry->kernel.device, &a->call, signature->y + has_y) ? entry : NULL;
}

void fmm_forget(void) {
  lock();
  for (Item **bucket = buckets, *item; bucket < buckets + BUCKETS; bucket++)
    while ((item = *bucket)) *bucket = item->next, free(item);
  items = 0;
  unlock();
}

void fmm_remember(const Arguments *a, Entry *entry) {
  if (a->words > MOST_KEY_WORDS) return;
  lock();
  Item **place = place_of(a);
  if (!*place && (*place = malloc(sizeof(Item) + 8 * a->words)))
    **place = (Item){NULL, entry, a->words}, memcpy((*place)->key, a->key, 8 * a->words), items++;
  bool full = items > MOST_KEYS;
  unlock();
  if (full) fmm_forget();
}

/* Around this size, each new array is new pages. NumPy asks for huge ones, and PyTorch does not. */
void fmm_ask_for_huge_pages(const Array *array) {
  if (array->device == ON_CPU && array->bytes >= MAPPED_BYTES)
    madvise((void *)((uintptr_t)array->data & -PAGE), array->bytes, MADV_HUGEPAGE);
}
