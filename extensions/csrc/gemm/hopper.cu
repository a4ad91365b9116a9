// The product on Hopper. One warp copies tiles of float32 a and of split b into a ring of stages. Two
// warpgroups each split 64 rows of a in registers, and multiply while the other adds up its last step.
#include <cudaTypedefs.h>

#include <algorithm>

#include "gemm/split.cuh"

#if CUDART_VERSION < 12050  // which lacks cudaGetDriverEntryPointByVersion

namespace fusedbn::gemm {

bool hopper_kernel_was_built() { return false; }

void multiply_on_hopper(const Operand&, const Operand&, const Halves&, const Output&, int, void*) {
  check_cuda(cudaErrorNotSupported);
}

}  // namespace fusedbn::gemm

#else

#include "gemm/hopper_ptx.cuh"

namespace fusedbn::gemm {
namespace {

constexpr int kCluster = 2;  // blocks on neighbouring tiles of a, which share their tile of b
constexpr int kStages = 6;
constexpr int kMathWarps = 8;
constexpr int kHopperThreads = (kMathWarps + 4) * 32;
constexpr int kLineBytes = kStep * sizeof(float);
constexpr int kTileBytes = kTile * kLineBytes, kStageBytes = 2 * kTileBytes;
constexpr int kSharedBytes = kStages * (kStageBytes + 16);  // with two barriers a stage

struct Problem {
  int a_rows, b_rows, steps;
  int a_spans, b_tiles;  // a span is the tiles of one cluster
  float* a_units;
  const float *b_units, *a_factors;
  const int* balanced;
  Output out;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Ring {
  uint32_t base, stage = 0, parity = 0;

  __device__ uint32_t a() const { return base + stage * kStageBytes; }
  __device__ uint32_t b() const { return a() + kTileBytes; }
  __device__ uint32_t filled() const { return base + kStages * kStageBytes + stage * 16; }
  __device__ uint32_t drained() const { return filled() + 8; }
  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// Calls visit(first row of a, first row of b) for this block's tiles. Blocks that run together stay within
// a band of b, so that both operands are found in L2.
template <typename Visit>
__device__ inline void for_each_tile(const Problem& p, Visit visit) {
  constexpr int kBand = 8;
  for (int index = blockIdx.x / kCluster; index < p.a_spans * p.b_tiles; index += gridDim.x / kCluster) {
    const int band = index / (kBand * p.a_spans) * kBand, within = index - band * p.a_spans;
    const int width = min(kBand, p.b_tiles - band);
    visit((within / width * kCluster + blockIdx.x % kCluster) * kTile, (band + within % width) * kTile);
  }
}

template <bool kTransposed>
__device__ inline void copy_tiles(const CUtensorMap& a, const CUtensorMap& b, const Problem& p, Ring ring) {
  const int share = blockIdx.x % kCluster * (kTile / kCluster);
  for_each_tile(p, [&](int a_row, int b_row) {
    for (int k = 0; k < p.steps * kStep; k += kStep, ring.advance()) {
      barrier_wait(ring.drained(), ring.parity ^ 1);
      barrier_expect(ring.filled(), kStageBytes);
      if (kTransposed) {
        for (int row = 0; row < kTile; row += kStep) {
          copy_box(ring.a() + row * kLineBytes, a, a_row + row, k, ring.filled());
        }
      } else {
        copy_box(ring.a(), a, k, a_row, ring.filled());
      }
      broadcast_box(ring.b() + share * kLineBytes, b, k, b_row + share, ring.filled(), (1 << kCluster) - 1);
    }
  });
}

// A thread holds two rows of a and of the output, and two of each 8 columns. The tensor cores take its rows
// to be 8 apart; giving it neighbours instead avoids bank conflicts in both layouts of a.
__device__ inline int thread_row() { return threadIdx.x / 4 * 2; }
__device__ inline int thread_column() { return threadIdx.x % 4 * 2; }

using Values = float2[2][kStep / 8];

template <bool kTransposed>
__device__ inline void load_step(Ring& ring, Values& values) {
  barrier_wait(ring.filled(), ring.parity);
  const int row = thread_row();
#pragma unroll
  for (int j = 0; j < kStep / 8; ++j) {
    const int k = 8 * j + thread_column();
    const int offset =
        kTransposed ? (row / kStep * kStep + k) * kLineBytes + row % kStep * 4 : row * kLineBytes + k * 4;
    const float2 first = load_pair(ring.a() + swizzled(offset));
    const float2 second = load_pair(ring.a() + swizzled(offset + kLineBytes));
    values[0][j] = kTransposed ? make_float2(first.x, second.x) : first;
    values[1][j] = kTransposed ? make_float2(first.y, second.y) : second;
  }
  ring.advance();
}

__device__ inline void balance_step(const float* factors, Values& values) {
#pragma unroll
  for (int j = 0; j < kStep / 8; ++j) {
    const float2 by = __ldg(reinterpret_cast<const float2*>(factors + 8 * j + thread_column()));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      values[r][j] = {times_factor(values[r][j].x, by.x), times_factor(values[r][j].y, by.y)};
    }
  }
}

// One step of a thread's two rows, each in a unit of its own.
struct Fragment {
  uint32_t high[2][4], low[2][4];
  float unit[2];
};

__device__ inline void split_step(const Values& values, Fragment& fragment, float (&row_largest)[2]) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const auto size = [&](int j) { return fmaxf(fabsf(values[r][j].x), fabsf(values[r][j].y)); };
    float largest = fmaxf(fmaxf(size(0), size(1)), fmaxf(size(2), size(3)));
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
    row_largest[r] = fmaxf(row_largest[r], largest);
    fragment.unit[r] = unit_for(largest);
    const float scale = inverse_of_unit(fragment.unit[r]);
#pragma unroll
    for (int j = 0; j < kStep / 8; ++j) {
      split_pair(values[r][j].x * scale, values[r][j].y * scale, fragment.high[j / 2][j % 2 * 2 + r],
                 fragment.low[j / 2][j % 2 * 2 + r]);
    }
  }
}

// The warpgroups take turns, so that the tensor cores serve one while the other adds.
__device__ inline void start_step(float (&partial)[64], const Fragment& a, uint32_t b_tile, int warpgroup) {
  const uint64_t b_high = matrix_descriptor(b_tile), b_low = b_high + 4;
  wait_for_turn(warpgroup);
  mma_begin(partial);
  // Tensor cores truncate as they add, so the small terms go first.
  mma<false>(partial, a.low[0], b_high);
  mma<true>(partial, a.low[1], b_high + 2);
  mma<true>(partial, a.high[0], b_low);
  mma<true>(partial, a.high[1], b_low + 2);
  mma<true>(partial, a.high[0], b_high);
  mma<true>(partial, a.high[1], b_high + 2);
  mma_commit();
  end_turn(warpgroup);
}

__device__ inline void store_pair(float* place, float first, float second, int count) {
  if (count >= 2 && reinterpret_cast<uintptr_t>(place) % 8 == 0) {
    *reinterpret_cast<float2*>(place) = {first, second};
  } else {
    if (count >= 1) place[0] = first;
    if (count >= 2) place[1] = second;
  }
}

__device__ inline void store_tile(const Problem& p, float (&sums)[64], int row, int first_column) {
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    sums[i] *= __ldg(p.b_units + min(first_column + i / 4 * 8 + i % 2, p.b_rows - 1));
  }
#pragma unroll
  for (int i = 0; i < 64; i += 4) {
    const int column = first_column + 2 * i, rows = p.a_rows - row, columns = p.b_rows - column;
    float* place = p.out.data + row * p.out.a_stride + column * p.out.b_stride;
    if (p.out.b_stride == 1) {
      store_pair(place, sums[i], sums[i + 1], rows > 0 ? columns : 0);
      store_pair(place + p.out.a_stride, sums[i + 2], sums[i + 3], rows > 1 ? columns : 0);
    } else {
      store_pair(place, sums[i], sums[i + 2], columns > 0 ? rows : 0);
      store_pair(place + p.out.b_stride, sums[i + 1], sums[i + 3], columns > 1 ? rows : 0);
    }
  }
}

template <bool kTransposed, bool kBalanced>
__device__ inline void multiply_tiles(const Problem& p, Ring ring, int warpgroup) {
  if (warpgroup == 1) end_turn(warpgroup);
  float partial[64] = {};
  Ring ahead = ring;
  for_each_tile(p, [&](int a_row, int b_row) {
    float sums[64] = {}, largest[2] = {};
    Values values;
    Fragment even, odd;
    const float* factors = p.a_factors;
    const auto load = [&] {
      load_step<kTransposed>(ahead, values);
      if (kBalanced) balance_step(factors, values), factors += kStep;
    };
    // While one step multiplies, the next is split and the one after that is loaded.
    const auto step = [&](const Fragment& present, Fragment& next, bool more) {
      start_step(partial, present, ring.b(), warpgroup);
      split_step(values, next, largest);
      if (more) load();
      mma_wait(partial);
      if (threadIdx.x % 32 < kCluster) barrier_arrive(ring.drained(), threadIdx.x % 32);
      ring.advance();
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i] = fmaf(partial[i], present.unit[i / 2 % 2], sums[i]);
    };
    load();
    split_step(values, even, largest);
    load();
    for (int left = p.steps; left > 0; left -= 2) {
      step(even, odd, left > 2);
      step(odd, even, left > 2);
    }

    const int row = a_row + thread_row();
    store_tile(p, sums, row, b_row + thread_column());
    if (b_row == 0 && thread_column() == 0) {
      store_pair(p.a_units + row, row_unit(largest[0]), row_unit(largest[1]), p.a_rows - row);
    }
  });
  if (warpgroup == 0) wait_for_turn(warpgroup);  // answers the last end_turn
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <bool kTransposed>
__global__ void __launch_bounds__(kHopperThreads, 1)
    hopper_product(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b, Problem p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char stages[];  // the swizzle's period
  const Ring ring{static_cast<uint32_t>(__cvta_generic_to_shared(stages))};
  if (threadIdx.x < kStages) {
    const Ring own{ring.base, threadIdx.x};
    barrier_init(own.filled(), 1);
    barrier_init(own.drained(), kMathWarps * kCluster);
  }
  cluster_sync();
  // The shuffle shows the compiler that whole warps branch together, so the ring gets uniform registers.
  const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
  if (warpgroup == kMathWarps / 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kMathWarps * 32) copy_tiles<kTransposed>(a, b, p, ring);
    __syncwarp();
    cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (__shfl_sync(kWholeWarp, *p.balanced, 0)) {
      multiply_tiles<kTransposed, true>(p, ring, warpgroup);
    } else {
      multiply_tiles<kTransposed, false>(p, ring, warpgroup);
    }
    cluster_sync();  // no block may leave while its neighbour still signals it
  }
#else
  __trap();
#endif
}

// Boxes of `box_lines` lines of kStep words. What lies outside the matrix reads as zero.
CUtensorMap box_map(const void* data, int lines, int length, int64_t pitch, int box_lines) {
  static const auto encode = [] {
    void* entry = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault));
    if (!entry) check_cuda(cudaErrorSymbolNotFound);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(entry);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(length), cuuint64_t(lines)}, pitch_bytes = pitch * sizeof(float);
  const cuuint32_t box[] = {kStep, cuuint32_t(box_lines)}, dense[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, const_cast<void*>(data), sizes, &pitch_bytes, box,
             dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    check_cuda(cudaErrorInvalidPitchValue);
  }
  return map;
}

}  // namespace

bool hopper_kernel_was_built() {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, hopper_product<false>));
  return attributes.ptxVersion == 90;
}

void multiply_on_hopper(const Operand& a, const Operand& b, const Halves& b_halves, const Output& out,
                        int multiprocessors, void* stream) {
  const bool transposed = a.depth_stride != 1;
  const auto kernel = transposed ? hopper_product<true> : hopper_product<false>;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  const CUtensorMap a_map = transposed ? box_map(a.data, a.depth, a.rows, a.depth_stride, kStep)
                                       : box_map(a.data, a.rows, a.depth, a.row_stride, kTile);
  const CUtensorMap b_map = box_map(b_halves.data, b.rows, b_halves.depth, b_halves.depth, kTile / kCluster);
  const Problem problem{a.rows,
                        b.rows,
                        b_halves.depth / kStep,
                        tiles_of(a.rows, kTile * kCluster),
                        tiles_of(b.rows),
                        a.units,
                        b.units,
                        a.factors,
                        a.balanced,
                        out};

  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {kCluster, 1, 1};
  const int clusters = std::min(problem.a_spans * problem.b_tiles, multiprocessors / kCluster);
  const cudaLaunchConfig_t launch{dim3(clusters * kCluster),
                                  dim3(kHopperThreads),
                                  kSharedBytes,
                                  static_cast<cudaStream_t>(stream),
                                  &cluster,
                                  1};
  check_cuda(cudaLaunchKernelEx(&launch, kernel, a_map, b_map, problem));
}

}  // namespace fusedbn::gemm

#endif  // CUDART_VERSION
