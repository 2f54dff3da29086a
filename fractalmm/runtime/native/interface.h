#ifndef FRACTALMM_EXECUTOR
#define FRACTALMM_EXECUTOR
enum {
  FRACTALMM_SUCCESS = 0,
  FRACTALMM_ERR_PARAM_NULLPTR = 161001,
  FRACTALMM_ERR_PARAM_INVALID = 161002, /* also a workspace that is too small, or an executor that has been run */
  FRACTALMM_ERR_RUNTIME_ERROR = 361001  /* no variant fits this device, or the GPU or the transport failed */
};

/* Its fields are private. It owns nothing, so there is nothing to free. */
typedef struct fractalmm_executor {
  const void *kernel;
  int64_t arguments[18];
} fractalmm_executor;
#endif
