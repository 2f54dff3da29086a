// What a kernel's source sees when g++ compiles it: CUDA's built-ins, and each PTX instruction that we emit.
// Nothing here knows how our kernels use them.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "layouts.h"
#include "machine.h"
#include "tensor_cores.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx (emulation::self->index)
#define __grid_constant__
#define blockIdx (emulation::self->block->index)
#define gridDim (emulation::grid)
#define fmm_memory (emulation::self->block->shared)
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")

using half = _Float16;
using std::isfinite;
template <class A, class B> auto max(A a, B b) { return std::max<std::common_type_t<A, B>>(a, b); }
template <class A, class B> auto min(A a, B b) { return std::min<std::common_type_t<A, B>>(a, b); }
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
inline half __float2half_rn(float value) { return half(value); }
inline size_t __cvta_generic_to_shared(const void* p) { return (const unsigned char*)p - fmm_memory + emulation::SHARED_BASE; }
inline void* __cvta_shared_to_generic(size_t address) { return fmm_memory + (address - emulation::SHARED_BASE); }
inline void __syncthreads() { emulation::meet_block(); }
inline void __syncwarp() { emulation::meet_warp(); }
inline int __shfl_sync(unsigned, int value, int lane) { return *(const int*)emulation::Operands(&value)[lane]; }
inline int __reduce_max_sync(unsigned mask, int value) {
  for (int flip = 1; flip < 32; flip *= 2)
    if (int other = __shfl_sync(mask, value, emulation::lane() ^ flip); other > value) value = other;
  return value;
}
inline bool __all_sync(unsigned mask, bool holds) { return !__reduce_max_sync(mask, !holds); }
inline uint32_t __shfl_xor_sync(unsigned mask, uint32_t value, int flip) { return __shfl_sync(mask, value, emulation::lane() ^ flip); }

namespace ptx {
using namespace emulation;
template <class T, class... Rest> std::array<T*, 1 + sizeof...(Rest)> vector(T& first, Rest&... rest) { return {&first, &rest...}; }
template <class T, size_t count> bool in_order(const std::array<T*, count>& registers) {
  for (size_t r = 0; r < count; ++r)
    if (registers[r] != registers[0] + r) return false;
  return true;
}
template <class T> auto copy_of(const void* bytes) {
  std::remove_const_t<T> value;
  return memcpy((void*)&value, bytes, sizeof value), value;
}

inline void setp_eq(bool& p, uint32_t a, uint32_t b) { p = a == b; }
inline void selp(uint32_t& d, uint32_t a, uint32_t b, bool p) { d = p ? a : b; }
inline void prefetch(const void* address) { *(const volatile char*)address; }

inline void prmt(uint32_t& d, uint32_t a, uint32_t b, uint32_t selector) {
  uint64_t bytes = uint64_t(b) << 32 | a;
  d = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    int8_t byte = bytes >> 8 * (selector & 7);
    d |= uint32_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
}
inline void lop3(uint32_t& d, uint32_t a, uint32_t b, uint32_t c, int table) {
  d = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) d |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
}
template <Type type> void fma(uint32_t& d, uint32_t a, uint32_t b, uint32_t c) { d = fma_pair(type, a, b, c); }

// Lanes 8i to 8i + 7 give the rows of matrix i.
template <size_t count, bool transposed> void ldmatrix(std::array<uint32_t*, count> d, uint32_t row) {
  Operands rows(&row);
  for (size_t half = 0; half < 2 * count; ++half) {
    Place place = place_in_matrix(lane(), half % 2, transposed);
    memcpy((uint16_t*)d[half / 2] + half % 2, at(*(const uint32_t*)rows[half / 2 * 8 + place.row], 16, 16) + place.column * 2, 2);
  }
}

template <int K, Type A, Type B, class Sum>
void mma(std::array<Sum*, 4> d, std::array<const uint32_t*, 4> a, std::array<const uint32_t*, 2> b, std::array<Sum*, 4> c) {
  static_assert(K == (A <= bf16 ? 16 : 32));
  Sum sums[] = {*c[0], *c[1], *c[2], *c[3]};
  uint32_t first[] = {*a[0], *a[1], *a[2], *a[3]}, second[] = {*b[0], *b[1]};
  multiply_by_warp(A, B, sums, first, second);
  for (int r = 0; r < 4; ++r) *d[r] = sums[r];
}

// A copy spoils its destination at once, and fills it as late as it may.
inline void cp_async(uint32_t to, const void* from, int size, int read) {
  require(uintptr_t(from) % size == 0 && read >= 0 && read <= size, "cp.async from a misaligned address");
  unsigned char* place = at(to, size, size);
  memset(place, SPOILT, size);
  self->copies.add([=] { memset(place, 0, size), memcpy(place, from, read); });
}
inline void cp_async_commit() { self->copies.commit(); }
inline void cp_async_wait(int pending) { self->copies.wait(pending); }

inline void nothing(...) {}
inline void griddepcontrol_wait() { self->early = false; }
inline void mapa(uint32_t& d, uint32_t address, int rank) { d = (rank + 1) << RANK_SHIFT | address; }
inline void mbarrier_init(uint32_t address, int count) { at(address, 8, 8), self->block->barriers[address] = {count, count}; }
inline Mbarrier& mbarrier(uint32_t address) {
  auto& barriers = block_at(address).barriers;
  require(barriers.count(address %= 1 << RANK_SHIFT), "an mbarrier is used before mbarrier.init");
  return barriers[address];
}
inline void mbarrier_arrive(uint32_t address, int bytes = 0) {
  Mbarrier& barrier = mbarrier(address);
  barrier.bytes += bytes;
  require(barrier.pending-- > 0 && barrier.bytes < 1 << 20, "an mbarrier's count is out of range");
  barrier.advance();
}
inline void mbarrier_try_wait(bool& done, uint32_t address, int parity) {
  Mbarrier& barrier = mbarrier(address);
  if (barrier.phase % 2 == parity) yield(), barrier.finish_copies();
  done = barrier.phase % 2 != parity;
}
// Spoils the destination, and leaves `fill` for when the barrier is waited for.
template <class Fill> void land(uint32_t to, int size, int alignment, uint32_t barrier, Fill fill) {
  require(!self->early, "an asynchronous copy starts before griddepcontrol.wait");
  unsigned char* place = at(to, size, alignment);
  memset(place, SPOILT, size), ++progress;
  mbarrier(barrier).copies.push_back([=] { return fill(place), size; });
}
inline void cp_async_bulk_prefetch(const void* from, int size) {
  require(uintptr_t(from) % 16 == 0 && size % 16 == 0 && size > 0, "cp.async.bulk with a misaligned address or size");
  prefetch(from), prefetch((const char*)from + size - 1);
}
inline void cp_async_bulk(uint32_t to, const void* from, int size, uint32_t barrier) {
  cp_async_bulk_prefetch(from, size);
  land(to, size, 16, barrier, [=](unsigned char* place) { memcpy(place, from, size); });
}
inline void st_async(uint32_t to, std::array<const float*, 4> values, uint32_t barrier) {
  std::array<float, 4> sent{*values[0], *values[1], *values[2], *values[3]};
  land(to, 16, 16, barrier, [=](unsigned char* place) { memcpy(place, &sent, 16); });
}

inline void cp_async_bulk_tensor(uint32_t to, const void* opaque, std::array<int*, 2> corner, uint32_t barrier) {
  TensorMap map = *(const TensorMap*)opaque;
  land(to, map.box_width * map.box_height, 8 * map.swizzle_bytes, barrier, [=, left = *corner[0], top = *corner[1]](unsigned char* place) {
    for (int y = 0; y < map.box_height; ++y)
      for (int x = 0; x < map.box_width; ++x) {
        bool inside = left + x < map.width && top + y < map.height;
        place[swizzled(y * map.box_width + x, map.swizzle_bytes)] = inside ? map.address[(top + y) * map.pitch + left + x] : 0;
      }
  });
}
inline void cp_async_bulk_tensor(uint32_t to, const void* map, std::array<int*, 2> corner, uint32_t barrier, uint16_t ranks) {
  for (uint32_t rank = 0; ranks >> rank; ++rank)
    if (ranks >> rank & 1) cp_async_bulk_tensor((rank + 1) << RANK_SHIFT | to, map, corner, (rank + 1) << RANK_SHIFT | barrier);
}

inline void elect(bool& chosen, unsigned) { meet_warp(), chosen = lane() == 7; }
inline void setmaxnreg(int count) {
  require(count % 8 == 0 && count >= 24 && count <= 256, "setmaxnreg's count is out of range");
  meet_warpgroup();
}
inline void wgmma_fence() { meet_warpgroup(), self->fenced = true; }
inline void wgmma_commit() { self->products.commit(), self->fenced = false; }
inline void wgmma_wait(int pending) { meet_warpgroup(), self->products.wait(pending); }

// It works on the registers later, where they lie.
template <int N, int K, Type A, Type B, class Sum, size_t count>
void wgmma(std::array<Sum*, count> d, std::array<const uint32_t*, 4> a, uint64_t descriptor, bool adds, int sign_a = 1,
           int sign_b = 1, int transposed = 0) {
  static_assert(count == N / 2 && K == (A <= bf16 ? 16 : 32));
  require(in_order(d) && in_order(a) && sign_a == 1 && sign_b == 1 && !transposed, "this form of wgmma is not emulated");
  multiply_by_warpgroup(A, B, N, d[0], a[0], descriptor, adds);
}
}  // namespace ptx
