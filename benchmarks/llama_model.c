/* Calls of llama.cpp's model whose structures ctypes would have to restate. */
#include <llama.h>

static void ignore(enum ggml_log_level level, const char *text, void *data) {}

struct llama_context *open_model(const char *path, int tokens, int threads) {
  llama_log_set(ignore, NULL), llama_backend_init();
  struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = tokens, settings.n_threads = settings.n_threads_batch = threads;
  return model ? llama_init_from_model(model, settings) : NULL;
}

int feed(struct llama_context *context, llama_token *tokens, int count, bool anew) {
  if (anew) llama_memory_clear(llama_get_memory(context), false);
  int status = llama_decode(context, llama_batch_get_one(tokens, count));
  return llama_synchronize(context), status;
}

void close_model(struct llama_context *context) {
  struct llama_model *model = (struct llama_model *)llama_get_model(context);
  llama_free(context), llama_model_free(model);
}
