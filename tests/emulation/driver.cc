// A stand-in for libcuda.so.1, over host memory. Its "fatbins" are the host libraries that nvcc.py makes.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <string>

#include "machine.h"

namespace emulation {
Thread* self;
Index grid;
unsigned long progress;

namespace {
constexpr size_t STACK = 1 << 17, PAGE = 4096, MOST_THREADS = 8 * 1024;
std::vector<Thread> threads;
std::vector<Block> blocks;
Meeting cluster;
jmp_buf scheduler, places[MOST_THREADS];
uint32_t shared_bytes;
std::function<void()> body;
const char* fault;

size_t number_of(const Thread& thread) { return &thread - threads.data(); }

void meet(Meeting& meeting, unsigned count) {
  unsigned round = meeting.round;
  ++progress;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  while (meeting.round == round) yield();
}

void fiber() {
  for (;;) yield(), body(), self->done = true, --self->block->running, ++progress;
}

void resume(Thread& thread) {
  self = &thread;
  if (!_setjmp(scheduler)) _longjmp(places[number_of(thread)], 1);
}

void start(Thread& thread) {
  static char* stacks = (char*)mmap(0, MOST_THREADS * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + number_of(thread) * STACK, 0, STACK};
  makecontext(&context, fiber, 0);
  self = &thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Each warp runs for as long as it can, so one that lacks a barrier gets far ahead. Odd clusters start with the last.
void run_cluster(unsigned number, bool early) {
  unsigned count = threads.size();
  cluster = {};
  for (unsigned rank = 0; rank < blocks.size(); ++rank) {
    blocks[rank] = {{unsigned(number * blocks.size() + rank)}, blocks[rank].shared, unsigned(count / blocks.size())};
    memset(blocks[rank].shared, SPOILT, shared_bytes);
  }
  for (Thread& thread : threads) thread.done = thread.fenced = false, thread.early = early, thread.copies = {};
  while (!fault && std::any_of(threads.begin(), threads.end(), [](Thread& thread) { return !thread.done; })) {
    unsigned long before = progress;
    for (unsigned turn = 0; turn < count / 32; ++turn) {
      Thread* warp = &threads[32 * (number % 2 ? count / 32 - 1 - turn : turn)];
      for (unsigned long last = ~progress; last != progress && !fault;) {
        last = progress;
        for (int lane = 0; lane < 32; ++lane)
          if (!warp[lane].done) resume(warp[lane]);
      }
    }
    if (progress == before && !fault) fault = "the block's threads wait for each other for ever";
  }
}

// Its end touches an unreadable page.
struct Fenced {
  size_t length;
  char *start, *data;
  explicit Fenced(size_t size = 0) : length((size + PAGE - 1) / PAGE * PAGE + PAGE) {
    start = (char*)mmap(0, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(start, SPOILT, length), mprotect(start + length - PAGE, PAGE, PROT_NONE);
    data = start + length - PAGE - (size + 15) / 16 * 16;
  }
  Fenced(const Fenced&) = delete;
  ~Fenced() { munmap(start, length); }
};
}  // namespace

void yield() {
  if (!_setjmp(places[number_of(*self)])) _longjmp(scheduler, 1);
}
void meet_warp() { meet(self->block->warps[self->index.x / 32], 32); }
void meet_warpgroup() { meet(self->block->warpgroups[self->index.x / 128], 128); }
void meet_block() { meet(self->block->all, threads.size() / blocks.size()); }
void meet_cluster() { meet(cluster, threads.size()); }
void require(bool holds, const char* what) {
  while (!holds) fault = fault ? fault : what, yield();
}
Block& block_at(uint32_t address) {
  uint32_t rank = address >> RANK_SHIFT;
  require(rank <= blocks.size(), "an address is outside the cluster");
  Block& block = rank ? blocks[rank - 1] : *self->block;
  require(block.running, "an address is in a block that has ended");
  return block;
}
unsigned char* at(uint32_t address, uint32_t size, uint32_t alignment) {
  uint32_t own = address % (1 << RANK_SHIFT);
  require(own >= SHARED_BASE && own + size <= SHARED_BASE + shared_bytes, "an address is outside shared memory");
  require(own % alignment == 0, "an address in shared memory is misaligned");
  return block_at(address).shared + (own - SHARED_BASE);
}
}  // namespace emulation

using namespace emulation;

namespace {
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201, NO_BINARY = 209, LAUNCH_FAILED = 719, NOT_WHILE_CAPTURING = 900 };
struct Kernel { std::function<void()> (*with)(void**); int most_threads, most_shared; };
struct Attribute { int id; alignas(8) unsigned value[16]; };
struct Config { unsigned grid[3], block[3], shared_bytes; void* stream; Attribute* attributes; unsigned count; };
std::recursive_mutex lock;
std::map<void*, Fenced*> allocations;
std::map<void*, std::vector<std::function<int()>>> graphs;
void* capturing;
thread_local int contexts, capture_mode;

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
int capability() { return setting("EMULATED_CAPABILITY", 90); }
int most_shared() { return (capability() == 90 || capability() == 100 ? 227 : capability() == 80 ? 163 : 99) << 10; }

int queue(void* stream, std::function<int()> work) {
  std::lock_guard guard(lock);
  if (!contexts) return INVALID_CONTEXT;
  return capturing && stream == capturing ? (graphs[stream].push_back(work), 0) : work();
}
}  // namespace

extern "C" {
// For tests: how often memory was allocated or a stream was waited for, the last launch, and graphs.
long emulated_blocking_calls, emulated_launches, emulated_last_cluster;
void* emulated_last_stream;
void emulated_capture(void* stream) { capturing = stream; }
int emulated_replay(void* stream) {
  std::lock_guard guard(lock);
  for (auto& work : graphs[stream])
    if (int status = work()) return status;
  return 0;
}
static int blocking() { return ++emulated_blocking_calls, capturing && capture_mode != 2 ? NOT_WHILE_CAPTURING : 0; }

int cuInit(unsigned) { return capability() ? 0 : NO_DEVICE; }
int cuGetErrorString(int status, const char** text) { return *text = status == LAUNCH_FAILED ? fault : "refused by the emulation", 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Emulated GPU"), 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
  if (which == 16) return *value = 4, 0;  // so few multiprocessors that persistent blocks take several tasks
  *value = which == 75 ? capability() / 10 : which == 76 ? capability() % 10 : most_shared();
  return which == 75 || which == 76 || which == 97 ? 0 : INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &lock, 0; }
int cuCtxPushCurrent_v2(void* context) { return context == &lock ? (++contexts, 0) : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void**) { return contexts-- ? 0 : INVALID_CONTEXT; }
int cuCtxGetCurrent(void** context) { return *context = contexts ? &lock : nullptr, 0; }
int cuCtxGetDevice(int* device) { return contexts ? *device = 0 : INVALID_CONTEXT; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cuStreamCreate(void** stream, unsigned) { return *stream = new char, 0; }
int cuStreamDestroy_v2(char* stream) { return delete stream, 0; }
int cuStreamSynchronize(void*) { return blocking(); }

int cuMemAlloc_v2(void** address, size_t size) {
  std::lock_guard guard(lock);
  if (setting("EMULATED_FULL", 0)) return OUT_OF_MEMORY;
  Fenced* memory = new Fenced(size);
  return allocations[*address = memory->data] = memory, blocking();
}
int cuMemFree_v2(void* address) {
  std::lock_guard guard(lock);
  return delete allocations.extract(address).mapped(), blocking();
}
int cuPointerGetAttribute(int* value, int which, char* address) {
  std::lock_guard guard(lock);
  auto after = allocations.upper_bound(address);
  bool known = after != allocations.begin() && address < std::prev(after)->second->start + std::prev(after)->second->length;
  return known && (which == 2 || which == 9) ? (*value = which == 2 ? 2 : 0, 0) : INVALID_VALUE;
}
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size, void* stream) {
  return queue(stream, [=] { return memcpy(to, from, size), 0; });
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, void* stream) { return cuMemcpyDtoDAsync_v2(to, from, size, stream); }
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, void* stream) { return cuMemcpyDtoDAsync_v2(to, from, size, stream); }
int cuMemsetD8Async(void* to, unsigned char value, size_t size, void* stream) {
  return queue(stream, [=] { return memset(to, value, size), 0; });
}

// An image is its size, the least and the greatest capability that run it, and a host library.
int cuModuleLoadData(void** module, const int64_t* image) {
  if (capability() < image[1] || capability() > image[2]) return NO_BINARY;
  int file = memfd_create("kernels", MFD_CLOEXEC);
  if (write(file, image + 3, image[0]) != image[0]) return INVALID_VALUE;
  *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return !contexts ? INVALID_CONTEXT : *module ? blocking() : NO_BINARY;
}
int cuModuleUnload(void*) { return 0; }
int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  return (*kernel = (Kernel*)dlsym(module, (std::string("emulated_") + name).c_str())) ? 0 : INVALID_VALUE;
}
int cuFuncSetAttribute(Kernel* kernel, int which, int value) {
  return which == 8 && value <= most_shared() ? (kernel->most_shared = value, 0) : INVALID_VALUE;
}
int cuFuncGetAttribute(int* value, int which, Kernel* kernel) { return *value = kernel->most_threads, which ? INVALID_VALUE : 0; }
int cuOccupancyMaxActiveClusters(int* count, Kernel*, const Config* config) {
  unsigned size = config->attributes->value[0];
  return *count = size > setting("EMULATED_LARGEST_CLUSTER", 8) ? 0 : 16 / size, config->attributes->id == 4 ? 0 : INVALID_VALUE;
}

int cuTensorMapEncodeTiled(TensorMap* map, int type, unsigned rank, const unsigned char* address, const int64_t* shape,
                           const int64_t* strides, const int* box, const int* steps, int interleave, int swizzle, int, int fill) {
  bool aligned = uintptr_t(map) % 64 == 0 && uintptr_t(address) % 16 == 0 && strides[0] % 16 == 0;
  bool emulated = type == 0 && rank == 2 && steps[0] * steps[1] == 1 && !interleave && !fill && swizzle >= 1 && swizzle <= 3;
  if (!aligned || !emulated || shape[0] < 1 || shape[1] < 1 || box[0] != 16 << swizzle || box[1] < 1 || box[1] > 256) return INVALID_VALUE;
  return *map = {address, shape[0], shape[1], strides[0], box[0], box[1], 16 << swizzle}, 0;
}

int cuLaunchKernelEx(const Config* config, Kernel* kernel, void** parameters, void**) {
  unsigned total = config->grid[0], count = config->block[0], bytes = config->shared_bytes, size = 1, early = 0;
  for (const Attribute* each = config->attributes; each < config->attributes + config->count; ++each) {
    if ((each->id != 4 && each->id != 6) || capability() < 90) return INVALID_VALUE;
    (each->id == 4 ? size : early) = each->value[0];
  }
  bool flat = config->grid[1] * config->grid[2] * config->block[1] * config->block[2] == 1;
  if (!total || !flat || size > 8 || total % size || count % 32 || count > kernel->most_threads || bytes > kernel->most_shared)
    return INVALID_VALUE;
  ++emulated_launches, emulated_last_cluster = size, emulated_last_stream = config->stream;
  return queue(config->stream, [=, call = kernel->with(parameters)] {
    std::deque<Fenced> memory;
    shared_bytes = bytes, fault = nullptr, body = call, grid = {total};
    blocks.assign(size, {}), threads.assign(size * count, {});
    for (Block& block : blocks) block.shared = (unsigned char*)memory.emplace_back(bytes).data;
    for (unsigned i = 0; i < size * count; ++i) threads[i].index = {i % count}, threads[i].block = &blocks[i / count], start(threads[i]);
    for (unsigned number = 0; number < total / size && !fault; ++number) run_cluster(number, early);
    return fault ? LAUNCH_FAILED : 0;
  });
}

int cuLaunchKernel(Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned count_x, unsigned count_y, unsigned count_z,
                   unsigned bytes, void* stream, void** parameters, void**) {
  Config config{{x, y, z}, {count_x, count_y, count_z}, bytes, stream};
  return cuLaunchKernelEx(&config, kernel, parameters, nullptr);
}
}
