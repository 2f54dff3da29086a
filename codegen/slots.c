/* TVM's generated code reaches its thread pool through this pointer. Filling it leaves the code needing no TVM.
   It is hidden because tvm-ffi's loader would otherwise point it back at TVM's pool. */
int fmm_launch();
__attribute__((visibility("hidden"))) void *__TVMBackendParallelLaunch = fmm_launch;
