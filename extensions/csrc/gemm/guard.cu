// Finds the outputs that float16's range may have spoilt, and recomputes them.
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
  int not_finite = 0;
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
      not_finite += !(fabsf(values[i]) <= FLT_MAX);
    }
  }

  // Each suspect takes a trip, and one that is not finite takes all its terms. A hopeless tile takes none.
  const int whole_sum = tiles_of(a.depth, 32 * kProbe), budget = 32 + 2 * whole_sum;
  const float fewest_trips = warp_sum(__popc(suspects) + float(not_finite) * whole_sum);
  int trips_left = __syncthreads_or(fewest_trips > budget) ? 0 : budget;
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

}  // namespace

void guard(const Operand& a, const Operand& b, float* out, bool apply_units, bool* unsafe, void* stream) {
  const int tiles = tiles_of(a.rows) * tiles_of(b.rows);
  const float floor_in_units = 0x1p11f * sqrtf(a.depth);
  const auto queue = static_cast<cudaStream_t>(stream);
  const auto check = apply_units ? check_tiles<true> : check_tiles<false>;
  check<<<tiles, kCheckThreads, 0, queue>>>(a, b, out, floor_in_units, unsafe);
  check_cuda(cudaGetLastError());
  redo(a, b, out, unsafe, stream);
}

}  // namespace fusedbn::gemm
