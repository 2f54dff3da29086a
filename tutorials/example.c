/* Calls up_proj of ops.toml from C or C++. ahead_of_time.py builds and runs this. */
#include <my_kernels.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 37, K = 576, N = 1536, GROUP = 64 };
enum { ONE = 0x3F80, SIXTY_FOUR = 0x4280, ANSWER = 0x4580 }; /* as bfloat16; the answer is 7 * 576 + 64 = 4096 */

static uint16_t *filled(size_t count, uint16_t bits) {
  uint16_t *values = (uint16_t *)malloc(count * sizeof *values);
  for (size_t i = 0; i < count; i++) values[i] = bits;
  return values;
}

static void check(int32_t status) {
  if (status == FRACTALMM_SUCCESS) return;
  fprintf(stderr, "status %d: %s\n", status, my_kernels_get_recent_err_msg());
  exit(1);
}

int main(void) {
  /* The header gives each array's type and shape. */
  uint16_t *x = filled(M * K, ONE), *scale = filled(K / GROUP * N, ONE), *bias = filled(N, SIXTY_FOUR);
  uint16_t *weight = filled(K * N / 4, 0x7777), *y = filled(M * N, 0);

  /* Phase 1 checks the arguments, and says how much room the call needs. */
  uint64_t size;
  fractalmm_executor executor;
  check(my_kernels_up_proj_get_workspace_size(x, weight, scale, bias, y, M, &size, &executor));

  /* Phase 2 runs it. */
  void *workspace = malloc(size);
  check(my_kernels_up_proj(workspace, size, &executor, NULL));

  int right = 0;
  for (int i = 0; i < M * N; i++) right += y[i] == ANSWER;
  printf("C: %d of %d results are 4096\n", right, M * N);
  free(x), free(scale), free(bias), free(weight), free(y), free(workspace);
  return right != M * N;
}
