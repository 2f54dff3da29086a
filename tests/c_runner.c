/* Runs exported operators on arrays from files. Each buffer ends at an unreadable page. test_export_c.py adds main. */
#include <kernels.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPECT(status, call) \
  if ((call) != (status)) fprintf(stderr, "line %d: %s\n", __LINE__, kernels_get_recent_err_msg()), exit(1)

static void *fenced(size_t size) {
  size_t page = sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
  char *memory = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(memory + room, page, PROT_NONE);
  return memory + room - size;
}

static void *read_file(const char *name, size_t size) {
  void *data = fenced(size);
  FILE *file = fopen(name, "rb");
  if (!file || fread(data, 1, size, file) != size) exit(2);
  fclose(file);
  return data;
}

static void write_file(const char *name, const void *data, size_t size) {
  FILE *file = fopen(name, "wb");
  fwrite(data, 1, size, file), fclose(file);
}

/* A transport for rank 0 of 2, whose peer has the same rows. */
static void mirror(fractalmm_transport *self, int64_t chunk, void *pieces, int64_t stride, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i++) ((char *)pieces)[stride + i] = ((char *)pieces)[i];
  self->status = 0;
}
static void echo(fractalmm_transport *self, int64_t chunk, int64_t to, const void *data, int64_t bytes, int64_t from,
                 void *into, int64_t room) {
  memcpy(into, data, room), self->status = 0;
}
static void arrived(fractalmm_transport *self, int64_t chunk) { self->status = 0; }
static void lost(fractalmm_transport *self, int64_t chunk) {}

fractalmm_transport transport = {mirror, NULL, arrived, .swap = echo}, failing = {mirror, NULL, lost};
fractalmm_executor executor;
uint64_t size;
