/* What a kernel's host code is given at each call. */
#include <stdint.h>

/* CUlaunchAttribute, CUlaunchConfig and CUtensorMap, as cuda.h lays them out. */
typedef struct { int64_t id; uint32_t value[16]; } attribute;
typedef struct { unsigned grid[3], block[3], shared_bytes; void *stream; attribute *attributes; unsigned count; } config;
typedef struct { _Alignas(128) int64_t words[16]; } tensor_map;
enum { MOST_ARGUMENTS = 24, LARGEST_CLUSTER = 8, CLUSTER_DIMENSION = 4 };

/* Stored packages are given this too, so fields are only ever added at its end. */
typedef struct {
  int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
  int (*copy)(void *, const void *, uint64_t, void *);
  void **kernels;
  void *stream;
  int32_t status, count;
  int64_t values[MOST_ARGUMENTS];
  int (*launch_with)(const config *, void *, void **, void **);
  int (*encode_map)(tensor_map *, int, uint32_t, void *, const int64_t *, const int64_t *, const int32_t *, const int32_t *,
                    int, int, int, int);
  int32_t multiprocessors;
  int32_t map_number; /* which argument `map` is, counting from 1 */
  int64_t map[16];
  int32_t (*clusters)[LARGEST_CLUSTER]; /* for each kernel, how many of each size an sm_90 holds at once */
} launcher;
