// The arithmetic instructions. They are compiled once, with the driver, and not with each kernel.
#pragma once
#include <cstdint>

namespace ptx {
enum Type { f16, bf16, e5m2, e4m3, s8 };

void cvt_e4m3(uint32_t& d, uint16_t pair);
void cvt_f16(uint32_t& d, uint16_t bits);
void cvt_bf16(uint16_t& d, float value);
template <Type type> void cvt_saturating(uint16_t& d, float high, float low);
uint32_t fma_pair(Type type, uint32_t a, uint32_t b, uint32_t c);
// `sums` are a lane's registers: float, or int32 if the operands are integers.
void multiply_by_warp(Type a, Type b, void* sums, const uint32_t* first, const uint32_t* second);
void multiply_by_warpgroup(Type a, Type b, int columns, void* sums, const uint32_t* first, uint64_t descriptor, bool adds);
}  // namespace ptx
