// What the 1x1 kernels need of the hardware beyond kernels/primitives.cuh: sm_80 or later. The tests'
// emulator has its own form of each.
#pragma once

#include "kernels/primitives.cuh"

#ifndef FUSEDBN_EMULATOR

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define FUSEDBN_FROM_SM80(...) __VA_ARGS__
#else
#define FUSEDBN_FROM_SM80(...) __trap()
#endif

namespace fusedbn {

// The shuffle tells the compiler that all lanes agree, so what follows from it takes no thread registers.
FUSEDBN_INLINE int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

FUSEDBN_INLINE void warp_barrier() { __syncwarp(); }
FUSEDBN_INLINE uint32_t shuffle_word(uint32_t word, int lanes) {
  return __shfl_xor_sync(0xffffffff, word, lanes);
}

// round_pair() after a ReLU, in one instruction. NaN stays NaN.
template <class T>
FUSEDBN_INLINE uint32_t round_rectified_pair(float low, float high) {
  uint32_t pair = 0;
  if constexpr (std::is_same_v<T, Half>) {
    FUSEDBN_FROM_SM80(asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)));
  } else {
    FUSEDBN_FROM_SM80(asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)));
  }
  return pair;
}

// Of an 8 x 8 matrix that is spread over the warp as load_matrices() spreads one.
FUSEDBN_INLINE uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), each spread over the warp as PTX's mma.m16n8k16 defines.
template <class T>
FUSEDBN_INLINE void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FUSEDBN_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    FUSEDBN_FROM_SM80(FUSEDBN_MMA("f16"));
  } else {
    FUSEDBN_FROM_SM80(FUSEDBN_MMA("bf16"));
  }
#undef FUSEDBN_MMA
}

// Four 8 x 8 matrices from shared memory. Lane 8i + r names row r of matrix i. Lane 4r + q gets the elements
// 2q and 2q + 1 of each matrix's row r, or if `Transposed` of its column r.
template <bool Transposed>
FUSEDBN_INLINE void load_matrices(uint32_t (&words)[4], const void* row) {
#define FUSEDBN_LDMATRIX(option)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])             \
               : "r"(uint32_t(__cvta_generic_to_shared(row)))                               \
               : "memory")
  if constexpr (Transposed) {
    FUSEDBN_LDMATRIX(".trans");
  } else {
    FUSEDBN_LDMATRIX("");
  }
#undef FUSEDBN_LDMATRIX
}

// Starts a copy of 16 bytes to shared memory, or if not `inside` writes zeros and reads nothing. L2 fetches
// the neighbours too, since a tile may take only part of each row.
FUSEDBN_INLINE void start_copy_or_zeros(void* to, const void* from, bool inside) {
  FUSEDBN_FROM_SM80(asm volatile(
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
      "l"(from), "r"(inside ? 16 : 0) : "memory"));
}

}  // namespace fusedbn

#endif
