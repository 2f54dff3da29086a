// Where the tensor cores' operands lie. A test holds each of these against NVIDIA's own, in CuTe.
#pragma once
#include <cstdint>

namespace ptx {
struct Holder { int lane, number; };  // a lane's register
struct Place { int row, column; };

// An instruction's k is 8 words of 32 bits. Each warp of a warpgroup has 16 rows of the first matrix, as for mma.
inline Holder holder_in_first(int row, int word) { return {row % 8 * 4 + word % 4, word / 4 * 2 + row / 8}; }
inline Holder holder_in_second(int column, int word) { return {column * 4 + word % 4, word / 4}; }
inline Place place_of_sum(int lane, int number) { return {lane / 4 + number / 2 % 2 * 8, number / 4 * 8 + lane % 4 * 2 + number % 2}; }

// Of the 16-bit element that ldmatrix leaves in one half of a lane's register.
inline Place place_in_matrix(int lane, int half, bool transposed) {
  return transposed ? Place{lane % 4 * 2 + half, lane / 4} : Place{lane / 4, lane % 4 * 2 + half};
}

// The number of an address's 16-byte piece within a span is XORed with the address's bits from bit 7 up.
inline uint32_t swizzled(uint32_t address, int span) { return address ^ (address >> 7 & (span / 16 - 1)) << 4; }

// Each column of wgmma's second matrix has a line of 128, 64 or 32 bytes: the descriptor's bits 62-63 are 1, 2 or 3.
// In units of 16 bytes, bits 0-13 have the start, and bits 32-45 the spacing of each 8 columns.
inline uint32_t address_in_second(uint64_t descriptor, int column, int byte) {
  uint32_t start = (descriptor & 0x3fff) * 16, spacing = (descriptor >> 32 & 0x3fff) * 16, span = 256 >> (descriptor >> 62);
  return swizzled(start + column / 8 * spacing + column % 8 * span + byte, span);
}
}  // namespace ptx
