// One function for each instruction. An `int` that says where is an address in shared memory.
#include <cuda_fp16.h>
#include <math_constants.h>
#include <stdint.h>
#define FMM_INLINE __device__ __forceinline__
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
struct alignas(64) CUtensorMap { uint64_t opaque[16]; };

extern __shared__ __align__(1024) unsigned char fmm_memory[];
// The same in every lane, and known to be: the assembler serialises wgmma in a branch that might diverge.
FMM_INLINE int fmm_uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }
FMM_INLINE int fmm_shared_start() { return __cvta_generic_to_shared(fmm_memory); }

FMM_INLINE bool fmm_both(bool a, bool b) { return a & b; }
FMM_INLINE bool fmm_either(bool a, bool b) { return a | b; }

template <class T> FMM_INLINE uint32_t fmm_load(int from) { return *(const T*)__cvta_shared_to_generic(from); }
template <class T> FMM_INLINE void fmm_read(void* to, int from) { *(T*)to = *(const T*)__cvta_shared_to_generic(from); }
template <class T> FMM_INLINE void fmm_store(int to, T value) { *(T*)__cvta_shared_to_generic(to) = value; }
template <class T> FMM_INLINE void fmm_copy_now(int to, const void* from) { fmm_store(to, *(const T*)from); }
template <class T> FMM_INLINE void fmm_move(void* to, const void* from) { *(T*)to = *(const T*)from; }

FMM_INLINE uint32_t fmm_permute(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(selector));
  return d;
}
// (a & mask) ^ flip. Written in C, two constants would take two instructions.
FMM_INLINE uint32_t fmm_mask_and_flip(uint32_t a, uint32_t mask, uint32_t flip) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(d) : "r"(a), "r"(mask), "r"(flip));
  return d;
}
FMM_INLINE uint32_t fmm_fma_float16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}
FMM_INLINE uint32_t fmm_fma_bfloat16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}
// Of the low 16 bits: two e4m3 as two float16, and one float16 as a float32.
FMM_INLINE uint32_t fmm_widen_e4m3(uint16_t pair) {
  uint32_t d;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(d) : "h"(pair));
  return d;
}
FMM_INLINE uint32_t fmm_widen_half(uint16_t bits) {
  uint32_t d;
  asm("cvt.f32.f16 %0, %1;" : "=r"(d) : "h"(bits));
  return d;
}
FMM_INLINE uint8_t fmm_narrow_float8_e4m3fn(float value) {
  uint16_t d;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(d) : "f"(value));
  return d;
}
FMM_INLINE uint8_t fmm_narrow_float8_e5m2(float value) {
  uint16_t d;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(d) : "f"(value));
  return d;
}
// What TVM's casts to bfloat16 name. CUDA's own header would add to every compilation.
struct nv_bfloat16 {
  uint16_t bits;
  FMM_INLINE nv_bfloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
};
FMM_INLINE void fmm_ldmatrix_2(uint32_t* d, int row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(d[0]), "=r"(d[1]) : "r"(row) : "memory");
}
FMM_INLINE void fmm_ldmatrix_4(uint32_t* d, int row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(row) : "memory");
}
FMM_INLINE void fmm_ldmatrix_transposed_1(uint32_t* d, int row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];" : "=r"(d[0]) : "r"(row) : "memory");
}
FMM_INLINE void fmm_ldmatrix_transposed_2(uint32_t* d, int row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(d[0]), "=r"(d[1]) : "r"(row) : "memory");
}
FMM_INLINE void fmm_ldmatrix_transposed_4(uint32_t* d, int row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(row) : "memory");
}
FMM_INLINE uint32_t fmm_swap_halves(uint32_t value) { return __shfl_xor_sync(0xffffffff, value, 16); }
FMM_INLINE int fmm_shuffle(int value, int lane) { return __shfl_sync(0xffffffff, value, lane); }
FMM_INLINE bool fmm_all(bool holds) { return __all_sync(0xffffffff, holds); }
FMM_INLINE int fmm_warp_max(int value) { return __reduce_max_sync(0xffffffff, value); }
FMM_INLINE void fmm_prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" : : "l"(from)); }

// 16 bytes, of which the first `size` are read and the rest are zeros.
FMM_INLINE void fmm_copy(int to, const void* from, int size) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(size) : "memory");
}
FMM_INLINE void fmm_copy_commit() { asm volatile("cp.async.commit_group;" : : : "memory"); }
template <int pending> FMM_INLINE void fmm_copy_wait() {
  asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory");
}

template <int count> FMM_INLINE void fmm_keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(count)); }
template <int count> FMM_INLINE void fmm_take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(count)); }

FMM_INLINE bool fmm_elect() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
FMM_INLINE void fmm_barrier_init(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals) : "memory");
}
FMM_INLINE void fmm_barrier_publish() { asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory"); }
FMM_INLINE void fmm_barrier_arrive(int barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}
FMM_INLINE void fmm_barrier_expect(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               : : "r"(barrier), "r"(bytes) : "memory");
}
FMM_INLINE void fmm_barrier_wait(int barrier, int parity) {
  uint32_t done;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  } while (!done);
}
FMM_INLINE void fmm_bulk_copy(int to, const void* from, int bytes, int barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               : : "r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

FMM_INLINE void fmm_bulk_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(from), "r"(bytes) : "memory");
}
// The map's box that starts at this byte of this row, with zeros past the array's edges.
FMM_INLINE void fmm_box_copy(int to, const CUtensorMap& map, int byte, int row, int barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               : : "r"(to), "l"(&map), "r"(byte), "r"(row), "r"(barrier) : "memory");
}
// The same, to the same place in each of the cluster's blocks that `mask` has.
FMM_INLINE void fmm_box_multicast(int to, const CUtensorMap& map, int byte, int row, int barrier, uint16_t mask) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               : : "r"(to), "l"(&map), "r"(byte), "r"(row), "r"(barrier), "h"(mask) : "memory");
}
FMM_INLINE void fmm_map_prefetch(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" : : "l"(&map) : "memory"); }

// A kernel may start while the one before it runs. Until it has waited, it may only prefetch from global memory.
// Only then does it let the next one start, which may count on all but this one being complete.
FMM_INLINE void fmm_wait_for_earlier_kernels() {
  asm volatile("griddepcontrol.wait;" : : : "memory");
  asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
}
FMM_INLINE int fmm_blocks() { return gridDim.x; }

FMM_INLINE uint32_t fmm_address_in(int block, int own) {
  uint32_t d;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(d) : "r"(own), "r"(block));
  return d;
}
FMM_INLINE void fmm_cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" : : : "memory");
  asm volatile("barrier.cluster.wait.aligned;" : : : "memory");
}
FMM_INLINE void fmm_barrier_arrive_in(int block, int barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" : : "r"(fmm_address_in(block, barrier)) : "memory");
}
FMM_INLINE void fmm_send(int to, const float* four, int barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               : : "r"(to), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier) : "memory");
}

// Of rows of `span` bytes, 128, 64 or 32, that are swizzled in eights. `further` bytes are added without a carry.
template <int span> FMM_INLINE uint64_t fmm_descriptor(int start, int further) {
  uint64_t fields = 1 << 16 | (uint64_t)(8 * span >> 4) << 32 | (uint64_t)(span == 128 ? 1 : span == 64 ? 2 : 3) << 62;
  uint64_t first = (start & 0x3ffff) >> 4 | fields;
  asm("" : "+l"(first));  // or the compiler would build each one from halves, in three instructions
  return first + (further >> 4);
}
FMM_INLINE void fmm_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
FMM_INLINE void fmm_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
template <int pending> FMM_INLINE void fmm_wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(pending) : "memory");
}
// Keeps the compiler from moving a register's uses across the fence or the wait.
FMM_INLINE void fmm_pin(float* r) { asm volatile("" : "+f"(*r) : : "memory"); }
FMM_INLINE void fmm_pin(int32_t* r) { asm volatile("" : "+r"(*r) : : "memory"); }
FMM_INLINE void fmm_pin(uint32_t* r) { asm volatile("" : "+r"(*r) : : "memory"); }
