// float32 products on float16 tensor cores: out = a * b^T.
//
// 1. Balance (balance.cu). A feature that is huge in one operand and tiny in the other is multiplied by a
//    power of two in one, and divided by it in the other. That changes no term.
// 2. Split (split.cuh). Each row is divided by a power of two, its *unit*, that brings its largest value near
//    2^15. Each value then becomes a high and a low float16, which together hold 23 of its 24 bits.
// 3. Multiply (hopper.cu, or cuBLAS). The tensor cores sum low * high + high * low + high * high. They
//    truncate as they add, so they get a short stretch of the depth at a time, and float32 adds join those.
// 4. Guard (guard.cu, redo.cu). float16 loses values that are far below their row's largest. Outputs that
//    this may have spoilt, and Inf and NaN, are recomputed. The device decides, so it works in CUDA graphs.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FUSEDBN_GEMM_ANYWHERE __host__ __device__
#else
#define FUSEDBN_GEMM_ANYWHERE
#endif

namespace fusedbn::gemm {

constexpr int kTile = 128;  // rows and columns of the output that a block computes or checks
constexpr int kStep = 32;   // depth that Hopper's tensor cores sum before an ordinary add takes over

// A matrix whose rows are multiplied along `depth`.
struct Operand {
  const float* data;
  int rows, depth;
  int64_t row_stride, depth_stride;
  // Per row, the power of two that the split divided it by; 0 for a row of zeros.
  float* units;
  // If `*balanced`, the split first multiplies each feature by its factor, a power of two. The two operands
  // share the flag, and their factors cancel.
  float* factors;
  int* balanced;
};

// An operand as float16 pairs. Each row holds `group` high parts, their `group` low parts, and so on.
struct Halves {
  void* data;
  int depth;  // the operand's, padded with zeros to a multiple of 2 * kStep and of `group`
  int group;
};

struct Output {
  float* data;
  int64_t a_stride, b_stride;  // from one row of a, or of b, to the next; one of them is 1
};

template <typename T>
FUSEDBN_GEMM_ANYWHERE constexpr T tiles_of(T size, int tile = kTile) {
  return (size + tile - 1) / tile;
}

// Hopper's copy engine reads an operand in place only if its lines are dense and 16-byte aligned.
inline bool has_aligned_lines(const Operand& a) {
  const bool by_rows = a.depth_stride == 1;
  const int64_t pitch = by_rows ? a.row_stride : a.depth_stride;
  return (by_rows || a.row_stride == 1) && pitch >= (by_rows ? a.depth : a.rows) && pitch % 4 == 0 &&
         reinterpret_cast<uintptr_t>(a.data) % 16 == 0;
}

struct Gpu {
  int major, minor, multiprocessors;
  bool hopper_kernel;  // whether multiply_on_hopper can run
};

// These act on the current device, and throw std::runtime_error if CUDA reports a failure.
Gpu describe_gpu(int device);

// On a Hopper GPU: false if it runs an older architecture's PTX, or the toolkit was too old for the kernel.
bool hopper_kernel_was_built();

// Fills the flag, and where it is set both operands' factors, up to the depth of their Halves.
void balance(const Operand& a, const Operand& b, int padded_depth, void* stream);

// Fills `halves` and a.units.
void split(const Operand& a, const Halves& halves, void* stream);

// Splits `a`, which needs aligned lines, while it multiplies. Fills `out` and a.units.
void multiply_on_hopper(const Operand& a, const Operand& b, const Halves& b_halves, const Output& out,
                        int multiprocessors, void* stream);

// Recomputes whatever the split could not hold. `out` is contiguous, and is first multiplied by
// the units if `apply_units`. `unsafe` is scratch memory, a flag per tile.
void guard(const Operand& a, const Operand& b, float* out, bool apply_units, bool* unsafe, void* stream);

// The guard's last step, for the tiles that it has marked unsafe.
void redo(const Operand& a, const Operand& b, float* out, const bool* unsafe, void* stream);

}  // namespace fusedbn::gemm
