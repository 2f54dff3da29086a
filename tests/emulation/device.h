// What a kernel's source sees when g++ compiles it: CUDA's built-ins, and each PTX instruction that we emit.
// The layouts are the PTX manual's. Nothing here knows how our kernels use them.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "machine.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx (emulation::self->index)
#define blockIdx (emulation::block_index)
#define fmm_memory (emulation::shared)
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")

using half = _Float16;
using std::max, std::min;
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
inline half __float2half_rn(float value) { return half(value); }
inline size_t __cvta_generic_to_shared(const void* p) { return (const unsigned char*)p - emulation::shared + emulation::SHARED_BASE; }
inline void __syncthreads() { emulation::meet_block(); }
inline void __syncwarp() { emulation::meet_warp(); }
inline int __shfl_sync(unsigned, int value, int lane) { return *(const int*)emulation::Operands(&value)[lane]; }

namespace ptx {
using namespace emulation;
template <class T, class... Rest> std::array<T*, 1 + sizeof...(Rest)> vector(T& first, Rest&... rest) { return {&first, &rest...}; }

// Element types: how many bits, and the value of each pattern.
inline double minifloat(uint32_t code, int exponent_bits, int mantissa_bits, bool has_infinity) {
  int top = (1 << exponent_bits) - 1, exponent = code >> mantissa_bits & top, mantissa = code & ((1 << mantissa_bits) - 1);
  double size = std::ldexp(mantissa + (exponent ? 1 << mantissa_bits : 0), max(exponent, 1) - top / 2 - mantissa_bits);
  if (exponent == top && (has_infinity || mantissa == (1 << mantissa_bits) - 1)) size = mantissa ? NAN : INFINITY;
  return code >> (exponent_bits + mantissa_bits) & 1 ? -size : size;
}
template <int E, int M, bool has_infinity = true> struct Float {
  static constexpr int bits = 1 + E + M;
  static double value(uint32_t code) { return minifloat(code, E, M, has_infinity); }
  static uint32_t nearest(double value) {
    uint32_t sign = std::signbit(value) << (E + M), infinity = ((1 << E) - 1) << M;
    if (!std::isfinite(value)) return std::isnan(value) ? 0x7fff : sign | infinity;
    int least = 2 - (1 << (E - 1)), exponent = value ? max(std::ilogb(value), least) : least;
    uint32_t code = ((exponent - least) << M) + std::nearbyint(std::ldexp(std::fabs(value), M - exponent));
    return sign | min(code, infinity);
  }
};
using f16 = Float<5, 10>;
using bf16 = Float<8, 7>;
using e5m2 = Float<5, 2>;
using e4m3 = Float<4, 3, false>;
struct s8 {
  static constexpr int bits = 8;
  static double value(uint32_t code) { return int8_t(code); }
};
template <class T> double field(uint32_t word, int number) { return T::value(word >> number * T::bits & ((1 << T::bits) - 1)); }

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
template <class T> void fma(uint32_t& d, uint32_t a, uint32_t b, uint32_t c) {
  auto one = [&](int i) { return T::nearest(std::fma(field<T>(a, i), field<T>(b, i), field<T>(c, i))); };
  d = one(0) | one(1) << 16;
}

// Lanes 8i to 8i + 7 give the rows of matrix i. Four lanes share each row, in order.
template <size_t count> void ldmatrix(std::array<uint32_t*, count> d, uint32_t row) {
  Operands rows(&row);
  for (size_t i = 0; i < count; ++i) memcpy(d[i], at(*(const uint32_t*)rows[8 * i + lane() / 4], 16, 16) + lane() % 4 * 4, 4);
}

// Tensor cores line the products and the old sum up with the largest, and drop all but `kept` bits after its first.
inline void accumulate(float& sum, const double* a, const double* b, int count, int kept) {
  double largest = std::fabs(sum), exact = sum;
  for (int k = 0; k < count; ++k) largest = max(largest, std::fabs(a[k] * b[k])), exact += a[k] * b[k];
  if (!std::isfinite(exact) || !largest) return void(sum = exact);
  double scale = std::ldexp(1, kept - std::ilogb(largest));
  int64_t total = sum * scale;
  for (int k = 0; k < count; ++k) total += int64_t(a[k] * b[k] * scale);
  sum = total / scale;
  if (std::isfinite(sum) && std::fabs(sum) > std::fabs(total / scale)) sum = std::nextafter(sum, 0.f);
}
inline void accumulate(int32_t& sum, const double* a, const double* b, int count, int) {
  for (int k = 0; k < count; ++k) sum += int(a[k] * b[k]);
}

// A warp's 16 rows of the first matrix. Register r of lane l has row l / 4 + 8 * (r % 2), and of the half of k that is
// r / 2, the quarter that is l % 4. This gives the two rows that this lane's sums need.
template <class T, int K> struct Rows {
  double values[2][K];
  explicit Rows(std::array<const uint32_t*, 4> a) {
    uint32_t own[] = {*a[0], *a[1], *a[2], *a[3]};
    Operands lanes(own);
    for (int row = 0; row < 2; ++row)
      for (int k = 0; k < K; ++k) {
        auto registers = (const uint32_t*)lanes[lane() / 4 * 4 + k % (K / 2) / (K / 8)];
        values[row][k] = field<T>(registers[k / (K / 2) * 2 + row], k % (K / 8));
      }
  }
};

// Sum r of lane l is at row l / 4 + 8 * (r / 2) and column 2 * (l % 4) + r % 2. Lane l has column l / 4 of the second
// matrix, with k laid out as in the first.
template <int K, class A, class B, class Sum>
void mma(std::array<Sum*, 4> d, std::array<const uint32_t*, 4> a, std::array<const uint32_t*, 2> b, std::array<Sum*, 4> c) {
  static_assert(K * A::bits == 256 && A::bits == B::bits);
  Rows<A, K> rows(a);
  uint32_t own[] = {*b[0], *b[1]};
  Operands lanes(own);
  for (int column = 0; column < 2; ++column) {
    double values[K];
    for (int k = 0; k < K; ++k) {
      auto registers = (const uint32_t*)lanes[(lane() % 4 * 2 + column) * 4 + k % (K / 2) / (K / 8)];
      values[k] = field<B>(registers[k / (K / 2)], k % (K / 8));
    }
    for (int r : {column, column + 2}) *d[r] = *c[r], accumulate(*d[r], rows.values[r / 2], values, K, 24);
  }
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

inline void fence_proxy_async() {}
inline void mbarrier_init(uint32_t address, int count) { at(address, 8, 8), barriers[address] = {count, count}; }
inline Mbarrier& mbarrier(uint32_t address) {
  require(barriers.count(address), "an mbarrier is used before mbarrier.init");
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
inline void cp_async_bulk(uint32_t to, const void* from, int size, uint32_t address) {
  require(uintptr_t(from) % 16 == 0 && size % 16 == 0 && size > 0, "cp.async.bulk with a misaligned address or size");
  unsigned char* place = at(to, size, 16);
  memset(place, SPOILT, size);
  mbarrier(address).copies.push_back([=] { return memcpy(place, from, size), size; });
}

inline void setmaxnreg(int count) {
  require(count % 8 == 0 && count >= 24 && count <= 256, "setmaxnreg's count is out of range");
  meet_warpgroup();
}
inline void wgmma_fence() { meet_warpgroup(), self->fenced = true; }
inline void wgmma_commit() { self->products.commit(); }
inline void wgmma_wait(int pending) { meet_warpgroup(), self->products.wait(pending), self->fenced = false; }

// Each warp of the four has 16 of the 64 rows, laid out as for mma, and its sums repeat mma's for each 8 columns.
// Unswizzled, the second matrix is in cores of 8 columns by 16 bytes of k. The descriptor has, in units of 16 bytes,
// their start in bits 0-13, their spacing along k in bits 16-29, and their spacing along the columns in bits 32-45.
template <int N, int K, class A, class B, class Sum, size_t count>
void wgmma(std::array<Sum*, count> d, std::array<const uint32_t*, 4> a, uint64_t descriptor, bool adds, int sign_a = 1,
           int sign_b = 1, int transposed = 0) {
  static_assert(count == N / 2 && K * A::bits == 256 && A::bits == B::bits);
  require(self->fenced, "wgmma without wgmma.fence");
  require(descriptor >> 46 == 0 && sign_a == 1 && sign_b == 1 && !transposed, "this form of wgmma is not emulated");
  uint32_t start = (descriptor & 0x3fff) * 16, along_k = (descriptor >> 16 & 0x3fff) * 16, along_n = (descriptor >> 32 & 0x3fff) * 16;
  self->products.add([=, rows = Rows<A, K>(a)] {
    for (int pair = 0; pair < N / 4; ++pair) {
      int column = pair / 2 * 8 + lane() % 4 * 2 + pair % 2;
      double values[K];
      for (int k = 0; k < K; ++k) {
        auto core_row = (const uint32_t*)at(start + k / (K / 2) * along_k + column / 8 * along_n + column % 8 * 16, 16, 16);
        values[k] = field<B>(core_row[k % (K / 2) / (K / 8)], k % (K / 8));
      }
      for (int row = 0; row < 2; ++row) {
        Sum& sum = *d[pair / 2 * 4 + row * 2 + pair % 2];
        sum = adds ? sum : 0;
        accumulate(sum, rows.values[row], values, K, A::bits == 8 ? 13 : 25);
      }
    }
  });
}
}  // namespace ptx
