// The arithmetic of the split, and what the product's kernels have in common.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cfloat>
#include <stdexcept>
#include <string>

#include "gemm/gemm.h"

namespace fusedbn::gemm {

constexpr unsigned kWholeWarp = 0xffffffffu;

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("split-precision GEMM: ") + cudaGetErrorString(status));
  }
}

// The power of two that brings `largest` into [2^14, 2^15), or the smallest normal one.
__device__ inline float unit_for(float largest) {
  return __int_as_float(max(__float_as_int(largest) & 0x7f800000, 15 << 23) - (14 << 23));
}

__device__ inline float row_unit(float largest) { return largest == 0 ? 0 : unit_for(largest); }

__device__ inline float inverse_of_unit(float unit) {
  return __int_as_float((254 << 23) - __float_as_int(unit));
}

// Exact, or else not finite, which makes the guard recompute the outputs that depend on it.
__device__ inline float times_factor(float value, float factor) {
  const float result = value * factor;
  return fabsf(result) < FLT_MIN && value != 0 ? NAN : result;
}

// high + low equals each value to 2^-23 of its size, or to 2^-25 where low is subnormal.
__device__ inline void split_pair(float first, float second, uint32_t& high, uint32_t& low) {
  const __half2 rounded = __floats2half2_rn(first, second);
  const __half2 rest = __floats2half2_rn(first - __low2float(rounded), second - __high2float(rounded));
  high = reinterpret_cast<const uint32_t&>(rounded);
  low = reinterpret_cast<const uint32_t&>(rest);
}

// The first row and column of this block's tile of the output.
__device__ inline int2 tile_origin(const Operand& b) {
  const int across = tiles_of(b.rows);
  return make_int2(blockIdx.x / across * kTile, blockIdx.x % across * kTile);
}

// Zero outside the matrix.
__device__ inline float element(const Operand& a, int row, int k) {
  return row < a.rows && k < a.depth ? __ldg(a.data + row * a.row_stride + k * a.depth_stride) : 0.f;
}

constexpr int kRun = 8;  // values of a row that a thread loads at once

__device__ inline void load_run(const Operand& a, int row, int k, float (&run)[kRun]) {
  const float* first = a.data + row * a.row_stride + k * a.depth_stride;
  if (row >= a.rows || k + kRun > a.depth) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = element(a, row, k + i);
  } else if (a.depth_stride == 1 && reinterpret_cast<uintptr_t>(first) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      const float4 four = __ldg(reinterpret_cast<const float4*>(first + i));
      run[i] = four.x, run[i + 1] = four.y, run[i + 2] = four.z, run[i + 3] = four.w;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = __ldg(first + i * a.depth_stride);
  }
}

}  // namespace fusedbn::gemm
