// One cluster of blocks at a time, with a fiber for each thread.
// driver.cc runs them, and device.h gives them their instructions.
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

struct Block;
struct Thread {
  Index index;
  Block* block;
  Groups copies, products;
  bool fenced = false, done = false;
  bool early = false;  // whether the kernel before this one may still be running
  const void* operand;
};

extern Thread* self;
extern Index grid;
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

struct Meeting { unsigned arrived, round; };
struct Block {
  Index index;
  unsigned char* shared;
  unsigned running;
  std::map<uint32_t, Mbarrier> barriers;
  Meeting warps[32], warpgroups[8], all;
};

// What cuTensorMapEncodeTiled keeps, for a matrix of bytes.
struct TensorMap {
  const unsigned char* address;
  int64_t width, height, pitch;
  int box_width, box_height, swizzle_bytes;
};

// An address in another block of the cluster has that block's rank, plus one, above this bit.
constexpr int RANK_SHIFT = 24;
Block& block_at(uint32_t shared_address);

void yield();
void meet_warp();
void meet_warpgroup();
void meet_block();
void meet_cluster();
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
