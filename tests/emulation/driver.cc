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
Index block_index;
unsigned char* shared;
unsigned long progress;
std::map<uint32_t, Mbarrier> barriers;

namespace {
constexpr size_t STACK = 1 << 17, PAGE = 4096;
struct Meeting { unsigned arrived, round; };
std::vector<Thread> threads;
Meeting warps[32], warpgroups[8], block;
jmp_buf scheduler, places[1024];
uint32_t shared_bytes;
std::function<void()> body;
const char* fault;

void meet(Meeting& meeting, unsigned count) {
  unsigned round = meeting.round;
  ++progress;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  while (meeting.round == round) yield();
}

void fiber() {
  for (;;) yield(), body(), self->done = true, ++progress;
}

void resume(Thread& thread) {
  self = &thread;
  if (!_setjmp(scheduler)) _longjmp(places[thread.index.x], 1);
}

void start(Thread& thread) {
  static char* stacks = (char*)mmap(0, 1024 * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + thread.index.x * STACK, 0, STACK};
  makecontext(&context, fiber, 0);
  self = &thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Each warp runs for as long as it can, so one that lacks a barrier gets far ahead. Odd blocks start with the last.
void run_block(unsigned count) {
  memset(shared, SPOILT, shared_bytes), memset(warps, 0, sizeof warps), memset(warpgroups, 0, sizeof warpgroups);
  barriers.clear(), block = {};
  for (unsigned i = 0; i < count; ++i) threads[i].done = threads[i].fenced = false, threads[i].copies = {};
  while (!fault && std::any_of(threads.begin(), threads.end(), [](Thread& thread) { return !thread.done; })) {
    unsigned long before = progress;
    for (unsigned turn = 0; turn < count / 32; ++turn) {
      Thread* warp = &threads[32 * (block_index.x % 2 ? count / 32 - 1 - turn : turn)];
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
  if (!_setjmp(places[self->index.x])) _longjmp(scheduler, 1);
}
void meet_warp() { meet(warps[self->index.x / 32], 32); }
void meet_warpgroup() { meet(warpgroups[self->index.x / 128], 128); }
void meet_block() { meet(block, threads.size()); }
void require(bool holds, const char* what) {
  while (!holds) fault = fault ? fault : what, yield();
}
unsigned char* at(uint32_t address, uint32_t size, uint32_t alignment) {
  require(address >= SHARED_BASE && address + size <= SHARED_BASE + shared_bytes, "an address is outside shared memory");
  require(address % alignment == 0, "an address in shared memory is misaligned");
  return shared + (address - SHARED_BASE);
}
}  // namespace emulation

using namespace emulation;

namespace {
enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_CONTEXT = 201, NO_BINARY = 209, LAUNCH_FAILED = 719, NOT_WHILE_CAPTURING = 900 };
struct Kernel { void (*call)(void**); int parameters, most_threads, most_shared; };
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
// For tests: how often memory was allocated or a stream was waited for, the last stream launched on, and graphs.
long emulated_blocking_calls, emulated_launches;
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
  *value = which == 75 ? capability() / 10 : which == 76 ? capability() % 10 : most_shared();
  return which == 75 || which == 76 || which == 97 ? 0 : INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &lock, 0; }
int cuCtxPushCurrent_v2(void* context) { return context == &lock ? (++contexts, 0) : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void**) { return contexts-- ? 0 : INVALID_CONTEXT; }
int cuCtxGetDevice(int* device) { return contexts ? *device = 0 : INVALID_CONTEXT; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cuStreamCreate(void** stream, unsigned) { return *stream = new char, 0; }
int cuStreamDestroy_v2(char* stream) { return delete stream, 0; }
int cuStreamSynchronize(void*) { return blocking(); }

int cuMemAlloc_v2(void** address, size_t size) {
  std::lock_guard guard(lock);
  Fenced* memory = new Fenced(size);
  return allocations[*address = memory->data] = memory, blocking();
}
int cuMemFree_v2(void* address) {
  std::lock_guard guard(lock);
  return delete allocations.extract(address).mapped(), blocking();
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
int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  return (*kernel = (Kernel*)dlsym(module, (std::string("emulated_") + name).c_str())) ? 0 : INVALID_VALUE;
}
int cuFuncSetAttribute(Kernel* kernel, int which, int value) {
  return which == 8 && value <= most_shared() ? (kernel->most_shared = value, 0) : INVALID_VALUE;
}

int cuLaunchKernel(Kernel* kernel, unsigned blocks, unsigned y, unsigned z, unsigned count, unsigned count_y, unsigned count_z,
                   unsigned bytes, void* stream, void** parameters, void**) {
  if (!blocks || y * z * count_y * count_z != 1 || count % 32 || count > kernel->most_threads || bytes > kernel->most_shared)
    return INVALID_VALUE;
  std::vector<int64_t> values;
  for (int i = 0; i < kernel->parameters; ++i) values.push_back(*(int64_t*)parameters[i]);
  ++emulated_launches, emulated_last_stream = stream;
  return queue(stream, [=]() mutable {
    std::vector<void*> addresses;
    for (int64_t& value : values) addresses.push_back(&value);
    Fenced memory(bytes);
    shared = (unsigned char*)memory.data, shared_bytes = bytes, fault = nullptr, body = [&] { kernel->call(addresses.data()); };
    threads.assign(count, {});
    for (unsigned i = 0; i < count; ++i) threads[i].index = {i}, start(threads[i]);
    for (block_index.x = 0; block_index.x < blocks && !fault; ++block_index.x) run_block(count);
    return fault ? LAUNCH_FAILED : 0;
  });
}
}
