// Nothing here knows how our kernels use the instructions.
#include "tensor_cores.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "layouts.h"
#include "machine.h"

namespace ptx {
namespace {
using namespace emulation;
using std::max, std::min;
constexpr int EXPONENT_BITS[] = {5, 8, 5, 4}, MANTISSA_BITS[] = {10, 7, 2, 3}, MOST_K = 32;

int fields_of(Type type) { return type <= bf16 ? 2 : 4; }

double value_of(Type type, uint32_t code) {
  if (type == s8) return int8_t(code);
  int E = EXPONENT_BITS[type], M = MANTISSA_BITS[type], top = (1 << E) - 1, exponent = code >> M & top, mantissa = code & ((1 << M) - 1);
  double size = std::ldexp(mantissa + (exponent ? 1 << M : 0), max(exponent, 1) - top / 2 - M);
  if (exponent == top && (type != e4m3 || mantissa == (1 << M) - 1)) size = mantissa ? NAN : INFINITY;
  return code >> (E + M) & 1 ? -size : size;
}

uint32_t nearest(Type type, double value) {
  int E = EXPONENT_BITS[type], M = MANTISSA_BITS[type];
  uint32_t sign = std::signbit(value) << (E + M), infinity = ((1 << E) - 1) << M;
  if (!std::isfinite(value)) return std::isnan(value) ? 0x7fff : sign | infinity;
  int least = 2 - (1 << (E - 1)), exponent = value ? max(std::ilogb(value), least) : least;
  uint32_t code = ((exponent - least) << M) + std::nearbyint(std::ldexp(std::fabs(value), M - exponent));
  return sign | min(code, infinity);
}

const auto VALUES = [] {
  std::array<std::vector<float>, 5> values;
  for (Type type : {f16, bf16, e5m2, e4m3, s8})
    for (int code = 0; code < 1 << 32 / fields_of(type); ++code) values[type].push_back(value_of(type, code));
  return values;
}();

// Gives where the next word's values go.
double* unpack(Type type, uint32_t word, double* values) {
  for (int bits = 32 / fields_of(type), at = 0; at < 32; at += bits) *values++ = VALUES[type][word >> at & ((1 << bits) - 1)];
  return values;
}

// Tensor cores line the products and the old sum up with the largest, and drop all but `kept` bits after its first.
void accumulate(float& sum, const double* a, const double* b, int count, int kept) {
  double largest = std::fabs(sum), exact = sum;
  for (int k = 0; k < count; ++k) largest = max(largest, std::fabs(a[k] * b[k])), exact += a[k] * b[k];
  if (!std::isfinite(exact) || !largest) return void(sum = exact);
  double scale = std::ldexp(1, kept - std::ilogb(largest));
  int64_t total = sum * scale;
  for (int k = 0; k < count; ++k) total += int64_t(a[k] * b[k] * scale);
  sum = total / scale;
  if (std::isfinite(sum) && std::fabs(sum) > std::fabs(total / scale)) sum = std::nextafter(sum, 0.f);
}

uint32_t held(const Operands& lanes, Holder holder) { return ((const uint32_t*)lanes[holder.lane])[holder.number]; }

// The two rows of the first matrix that this lane's sums need. Sums r and r + 2 have one each, and the same column.
struct Rows {
  Type type;
  double values[2][MOST_K];

  Rows(Type type, const uint32_t* own) : type(type) {
    Operands lanes(own);
    for (int row = 0; row < 2; ++row) {
      double* next = values[row];
      for (int word = 0; word < 8; ++word)
        next = unpack(type, held(lanes, holder_in_first(place_of_sum(lane(), 2 * row).row, word)), next);
    }
  }

  void add_column(Type other, const uint32_t (&words)[8], void* sums, int first, int kept) const {
    double column[MOST_K], *next = column;
    for (uint32_t word : words) next = unpack(other, word, next);
    for (int row = 0; row < 2; ++row)
      if (type != s8) accumulate(((float*)sums)[first + 2 * row], values[row], column, next - column, kept);
      else for (int k = 0; k < MOST_K; ++k) ((uint32_t*)sums)[first + 2 * row] += int(values[row][k] * column[k]);
  }
};
}  // namespace

void cvt_e4m3(uint32_t& d, uint16_t pair) { d = nearest(f16, VALUES[e4m3][pair & 0xff]) | nearest(f16, VALUES[e4m3][pair >> 8]) << 16; }
void cvt_f16(uint32_t& d, uint16_t bits) { memcpy(&d, &VALUES[f16][bits], 4); }
void cvt_bf16(uint16_t& d, float value) { d = nearest(bf16, value); }

// e4m3 has numbers where `nearest` has infinity, so this searches. The codes of positive numbers are in their order.
template <Type type> void cvt_saturating(uint16_t& d, float high, float low) {
  auto code = [](float value) -> int {
    const float *values = VALUES[type].data(), size = std::fabs(value);
    int above = std::lower_bound(values + 1, values + (type == e4m3 ? 0x7e : 0x7b), size) - values;
    double past_middle = size - (double(values[above - 1]) + values[above]) / 2;
    return std::isnan(value) ? 0x7f : std::signbit(value) << 7 | (above - (past_middle ? past_middle < 0 : above % 2));
  };
  d = code(high) << 8 | code(low);
}
template void cvt_saturating<e4m3>(uint16_t&, float, float);
template void cvt_saturating<e5m2>(uint16_t&, float, float);

uint32_t fma_pair(Type type, uint32_t a, uint32_t b, uint32_t c) {
  double terms[6];
  unpack(type, c, unpack(type, b, unpack(type, a, terms)));
  return nearest(type, std::fma(terms[0], terms[2], terms[4])) | nearest(type, std::fma(terms[1], terms[3], terms[5])) << 16;
}

void multiply_by_warp(Type a, Type b, void* sums, const uint32_t* first, const uint32_t* second) {
  Rows rows(a, first);
  Operands lanes(second);
  for (int number = 0; number < 2; ++number) {
    uint32_t words[8];
    for (int word = 0; word < 8; ++word) words[word] = held(lanes, holder_in_second(place_of_sum(lane(), number).column, word));
    rows.add_column(b, words, sums, number, 24);
  }
}

void multiply_by_warpgroup(Type a, Type b, int columns, void* sums, const uint32_t* first, uint64_t descriptor, bool adds) {
  require(self->fenced, "wgmma without wgmma.fence");
  require(descriptor >> 62 && !(descriptor >> 46 & 0xffff), "this form of descriptor is not emulated");
  self->products.add([=, rows = Rows(a, first), given = std::array{first[0], first[1], first[2], first[3]}] {
    require(!memcmp(first, &given, sizeof given), "a register changes while wgmma reads it");
    if (!adds) memset(sums, 0, columns / 2 * 4);
    for (int pair = 0; pair < columns / 4; ++pair) {
      uint32_t words[8], number = pair / 2 * 4 + pair % 2, column = place_of_sum(lane(), number).column;
      for (int byte : {0, 16}) memcpy(words + byte / 4, at(address_in_second(descriptor, column, byte), 16, 16), 16);
      rows.add_column(b, words, sums, number, fields_of(a) == 4 ? 13 : 25);
    }
  });
}
}  // namespace ptx
