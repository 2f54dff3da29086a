// Holds the emulation's layouts against CuTe's. It prints each that differs, and then how many it compared.
#include <cstdio>
#include <cute/tensor.hpp>
// These need the one above.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "layouts.h"

using namespace cute;
int compared;
#define SAME(ours, theirs) (++compared, int(ours) != int(theirs) && printf("differs: %s\n", #ours))

// CuTe maps a thread and a value to an element's number, counting down the columns.
template <class Instruction> void fragments() {
  using Traits = MMA_Traits<Instruction>;
  auto [m, n, k] = typename Traits::Shape_MNK{};
  int per_word = k / 8;
  typename Traits::ALayout first;
  typename Traits::BLayout second;
  typename Traits::CLayout sums;
  for (int thread = 0; thread < size<0>(first); ++thread) {
    for (int value = 0; value < size<1>(first); ++value) {
      int row = first(thread, value) % m, depth = first(thread, value) / m;
      ptx::Holder holder = ptx::holder_in_first(row % 16, depth / per_word);
      SAME(row / 16 * 32 + holder.lane, thread), SAME(holder.number * per_word + depth % per_word, value);
    }
    for (int value = 0; m == 16 && value < size<1>(second); ++value) {
      int depth = second(thread, value) / n;
      ptx::Holder holder = ptx::holder_in_second(second(thread, value) % n, depth / per_word);
      SAME(holder.lane, thread), SAME(holder.number * per_word + depth % per_word, value);
    }
    for (int value = 0; value < size<1>(sums); ++value) {
      ptx::Place place = ptx::place_of_sum(thread % 32, value);
      SAME(thread / 32 * 16 + place.row + place.column * m, sums(thread, value));
    }
  }
}

// These maps count bits.
template <class Instruction> void matrices(bool transposed) {
  typename Copy_Traits<Instruction>::SrcLayout from;
  typename Copy_Traits<Instruction>::DstLayout to;
  for (int lane = 0; lane < 32; ++lane)
    for (int half = 0; half < size<1>(to) / 16; ++half) {
      ptx::Place place = ptx::place_in_matrix(lane, half % 2, transposed);
      SAME(from(half / 2 * 8 + place.row, place.column * 16), to(lane, half * 16));
    }
}

template <class Atom> void descriptors() {
  alignas(1024) static int8_t memory[64 * 128];
  constexpr int span = size<1>(Atom{});
  auto tile = make_tensor(make_smem_ptr(memory), tile_to_shape(Atom{}, Shape<_64, Int<span>>{}));
  uint64_t first = SM90::GMMA::make_gmma_desc<GMMA::Major::K>(local_tile(tile, Shape<_64, _32>{}, make_coord(0, 0))).desc_;
  for (int column = 0; column < 64; ++column)
    for (int byte = 0; byte < span; ++byte) {
      SAME(ptx::address_in_second(first + byte / 32 * 2, column, byte % 32), &tile(column, byte) - memory);
      SAME(ptx::swizzled(column * span + byte, span), &tile(column, byte) - memory);
    }
}

int main() {
  fragments<SM80_16x8x16_F32F16F16F32_TN>(), fragments<SM80_16x8x16_F32BF16BF16F32_TN>(), fragments<SM80_16x8x32_S32S8S8S32_TN>();
  fragments<SM90_64x256x16_F32BF16BF16_RS<GMMA::Major::K, GMMA::Major::K>>();
  fragments<SM90_64x8x16_F32F16F16_RS<GMMA::Major::K, GMMA::Major::K>>();
  fragments<SM90_64x128x32_F32E4M3E4M3_RS_TN<>>(), fragments<SM90_64x128x32_S32S8S8_RS_TN>();
  matrices<SM75_U32x2_LDSM_N>(false), matrices<SM75_U32x4_LDSM_N>(false), matrices<SM75_U16x2_LDSM_T>(true);
  matrices<SM75_U16x4_LDSM_T>(true), matrices<SM75_U16x8_LDSM_T>(true);
  descriptors<GMMA::Layout_K_SW128_Atom<int8_t>>(), descriptors<GMMA::Layout_K_SW64_Atom<int8_t>>();
  descriptors<GMMA::Layout_K_SW32_Atom<int8_t>>();
  printf("\ncompared %d\n", compared);
}
