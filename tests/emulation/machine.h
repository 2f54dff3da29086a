// One block of threads at a time, each a fiber. driver.cc runs them, and device.h gives them their instructions.
#pragma once
#include <csetjmp>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <vector>

namespace emulation {
constexpr uint32_t SHARED_BASE = 1024;
constexpr int SPOILT = 0xff;  // NaN in most formats

struct Index { unsigned x; };

// Asynchronous work, in the groups that are committed and waited for.
struct Groups {
  std::deque<std::vector<std::function<void()>>> groups{1};
  void add(std::function<void()> work) { groups.back().push_back(std::move(work)); }
  void commit() { groups.emplace_back(); }
  void wait(size_t pending) {
    for (; groups.size() > pending + 1; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};

struct Thread {
  Index index;
  Groups copies, products;
  bool fenced = false, done = false;
  const void* operand;
};

extern Thread* self;
extern Index block_index;
extern unsigned char* shared;
extern unsigned long progress;

struct Mbarrier {
  int count, pending, bytes = 0, phase = 0;
  std::vector<std::function<int()>> copies;
  void advance() {
    ++progress;
    if (pending == 0 && bytes == 0) ++phase, pending = count;
  }
  void finish_copies() {
    for (; !copies.empty(); copies.pop_back()) bytes -= copies.back()(), advance();
  }
};
extern std::map<uint32_t, Mbarrier> barriers;

void yield();
void meet_warp();
void meet_warpgroup();
void meet_block();
void require(bool holds, const char* fault);
unsigned char* at(uint32_t shared_address, uint32_t size, uint32_t alignment);
inline int lane() { return self->index.x % 32; }

// While it lasts, each lane of the warp can read the others' operands.
struct Operands {
  explicit Operands(const void* own) { self->operand = own, meet_warp(); }
  ~Operands() { meet_warp(); }
  const void* operator[](int other) const { return self[other - lane()].operand; }
};
}  // namespace emulation
