// Finds the outputs that float16's range may have spoilt, and recomputes them in float32.
//
// Besides its relative error, a split value is off by up to 2^-25 units, and its partner is below 2^15 units.
// Over a row that adds about 2^-11 sqrt(depth) unit_a unit_b. This is within the relative error, 2^-22 of
// sum |a b|, provided that the sum reaches a floor 2^22 times as large. |out| proves that for nearly every
// output, and the first few terms prove it for those that are small by chance.
#include <cfloat>

#include "gemm/split.cuh"

namespace fusedbn::gemm {
namespace {

constexpr int kCheckThreads = 512;
constexpr int kWarpRows = kTile / (kCheckThreads / 32), kLaneColumns = kTile / 32;
constexpr int kProbe = 8;  // terms that a lane loads at once
static_assert(kWarpRows * kLaneColumns <= 32, "a lane keeps its suspects in one word");

__device__ inline int2 tile_origin(const Operand& b) {
  const int across = tiles_of(b.rows);
  return make_int2(blockIdx.x / across * kTile, blockIdx.x % across * kTile);
}

__device__ inline float warp_sum(float value) {
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(kWholeWarp, value, lanes);
  return value;
}

// A warp sums one output's terms until they exceed `floor`. If they never do, it has the true value.
// Returns the number of round trips to memory.
__device__ inline int settle(const Operand& a, const Operand& b, int row, int column, float floor,
                             float* out) {
  const int lane = threadIdx.x % 32;
  float sum = element(a, row, lane) * element(b, column, lane), size = fabsf(sum);
  int trips = 1;
  for (int k = 32; !(warp_sum(size) > floor); k += 32 * kProbe, ++trips) {
    if (k >= a.depth) {
      sum = warp_sum(sum);
      if (lane == 0) *out = sum;
      break;
    }
#pragma unroll
    for (int i = 0; i < kProbe; ++i) {
      const float left = element(a, row, k + 32 * i + lane), right = element(b, column, k + 32 * i + lane);
      sum = fmaf(left, right, sum);
      size += fabsf(left * right);
    }
  }
  return trips;
}

// Settles a tile's suspects one by one, or marks it unsafe when that takes too long.
template <bool kApplyUnits>
__global__ void __launch_bounds__(kCheckThreads, kApplyUnits ? 1 : 2)
    check_tiles(Operand a, Operand b, float* out, float floor_in_units, bool* unsafe) {
  const int2 origin = tile_origin(b);
  const int lane = threadIdx.x % 32, first_row = origin.x + threadIdx.x / 32 * kWarpRows;
  unsigned suspects = 0;  // bit j * kWarpRows + i stands for the lane's row i and column j
#pragma unroll 2
  for (int j = 0; j < kLaneColumns; ++j) {
    const int column = origin.y + 32 * j + lane, rows = column < b.rows ? a.rows - first_row : 0;
    const float b_unit = __ldg(b.units + min(column, b.rows - 1));
    const auto place = [&](int i) { return out + int64_t{first_row + i} * b.rows + column; };
    float values[kWarpRows];
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) values[i] = i < rows ? *place(i) : 0;
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      const float a_unit = __ldg(a.units + min(first_row + i, a.rows - 1));
      if (kApplyUnits && i < rows) *place(i) = values[i] = values[i] * a_unit * b_unit;
      const bool sound = fabsf(values[i]) >= floor_in_units * a_unit * b_unit && fabsf(values[i]) <= FLT_MAX;
      suspects |= unsigned{i < rows && !sound} << (j * kWarpRows + i);
    }
  }
  __syncwarp();

  int trips_left = 32 + 2 * tiles_of(a.depth, 32 * kProbe);
  unsigned lanes;
  while ((lanes = __ballot_sync(kWholeWarp, suspects)) && trips_left > 0) {
    const int owner = __ffs(lanes) - 1, slot = __ffs(__shfl_sync(kWholeWarp, suspects, owner)) - 1;
    if (lane == owner) suspects &= suspects - 1;
    const int row = first_row + slot % kWarpRows, column = origin.y + slot / kWarpRows * 32 + owner;
    float* suspect = out + int64_t{row} * b.rows + column;
    // The split turns Inf into NaN, so no size of the terms vouches for a value that is not finite.
    const float floor =
        fabsf(*suspect) <= FLT_MAX ? floor_in_units * a.units[row] * b.units[column] : INFINITY;
    trips_left -= settle(a, b, row, column, floor, suspect);
  }
  const bool gave_up = __syncthreads_or(lanes != 0);
  if (threadIdx.x == 0) unsafe[blockIdx.x] = gave_up;
}

constexpr int kRedoThreads = 256;
constexpr int kSlab = 2 * kRun;  // depth that a block holds in shared memory: a run per thread
constexpr int kRedoChunk = 256;  // depth summed on its own, so that rounding errors grow slowly
using Slab = float[kSlab][kTile];

// (row, k) of a thread's run in a slab, such that neighbouring threads read neighbouring memory.
__device__ inline int2 run_place(const Operand& a) {
  const int thread = threadIdx.x;
  return a.row_stride == 1 ? make_int2(thread % kTile, thread / kTile * kRun)
                           : make_int2(thread / 2, thread % 2 * kRun);
}

// A thread's 8 rows or columns are two runs of 4, half a tile apart.
__device__ inline int spread(int thread, int i) { return i / 4 * (kTile / 2) + thread * 4 + i % 4; }

// A plain float32 product of the tiles that are marked unsafe.
__global__ void __launch_bounds__(kRedoThreads, 1)
    redo_tiles(Operand a, Operand b, float* out, const bool* unsafe) {
  if (!unsafe[blockIdx.x]) return;
  __shared__ __align__(16) Slab a_slab, b_slab;
  const int2 origin = tile_origin(b);
  const int down = threadIdx.x / 16, across = threadIdx.x % 16;
  const int2 in_a = run_place(a), in_b = run_place(b);
  float a_run[kRun], b_run[kRun];
  const auto fetch = [&](int k) {
    load_run(a, origin.x + in_a.x, k + in_a.y, a_run);
    load_run(b, origin.y + in_b.x, k + in_b.y, b_run);
  };

  float totals[8][8] = {};
  fetch(0);
  for (int chunk = 0; chunk < a.depth; chunk += kRedoChunk) {
    float sums[8][8] = {};
    for (int k = chunk; k < min(chunk + kRedoChunk, a.depth); k += kSlab) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        a_slab[in_a.y + i][in_a.x] = a_run[i];
        b_slab[in_b.y + i][in_b.x] = b_run[i];
      }
      __syncthreads();
      fetch(k + kSlab);
#pragma unroll
      for (int d = 0; d < kSlab; ++d) {
#pragma unroll
        for (int i = 0; i < 64; ++i) {
          sums[i / 8][i % 8] += a_slab[d][spread(down, i / 8)] * b_slab[d][spread(across, i % 8)];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) totals[i / 8][i % 8] += sums[i / 8][i % 8];
  }
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    const int row = origin.x + spread(down, i / 8), column = origin.y + spread(across, i % 8);
    if (row < a.rows && column < b.rows) out[int64_t{row} * b.rows + column] = totals[i / 8][i % 8];
  }
}

}  // namespace

void guard(const Operand& a, const Operand& b, float* out, bool apply_units, bool* unsafe, void* stream) {
  const int tiles = tiles_of(a.rows) * tiles_of(b.rows);
  const float floor_in_units = 0x1p11f * sqrtf(a.depth);
  const auto queue = static_cast<cudaStream_t>(stream);
  const auto check = apply_units ? check_tiles<true> : check_tiles<false>;
  check<<<tiles, kCheckThreads, 0, queue>>>(a, b, out, floor_in_units, unsafe);
  redo_tiles<<<tiles, kRedoThreads, 0, queue>>>(a, b, out, unsafe);
  check_cuda(cudaGetLastError());
}

}  // namespace fusedbn::gemm
