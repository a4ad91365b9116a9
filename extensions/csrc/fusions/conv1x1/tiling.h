// How the kernels of a 1x1 convolution with BatchNorm cut up their work. binding.cpp has the method.
//
// The tensors are matrices with a row for each position. A *slice* is 32 channels, a *band* half a slice, a
// *group* 16 rows, and a *tile* the rows that a block takes at a time. The blocks of a *stripe* take the same
// tiles, each for its own slices.
#pragma once

#include <span>

#include "plan.h"

namespace fusedbn::conv1x1 {

constexpr int kSliceChannels = 32, kSliceChunks = 4, kSliceRowBytes = 64, kBandChannels = 16, kGroupRows = 16;
constexpr int kBandRows = 32;  // that a warp with a band takes at a time
constexpr int kMaxStages = 8;

// The kernels are compiled for these numbers of input channels. Fewer are padded with zeros.
constexpr int kDepths[] = {32, 64, 96, 128, 192, 256};

enum Kernel { kMoments, kOutput, kGradientSums, kInputGradient, kKernels };

// The warps that a kernel's register use lets an SM hold.
constexpr int resident_warps(Kernel kernel, int depth) {
  if (kernel == kMoments) return depth <= 64 ? 24 : depth <= 128 ? 20 : 16;
  if (kernel == kOutput) return depth <= 64 ? 16 : depth <= 128 ? 12 : 8;
  if (kernel == kGradientSums && depth <= 32) return 24;
  if (kernel == kInputGradient && depth <= 32) return 20;
  return depth <= 64 ? 16 : depth <= 128 ? 12 : 8;
}

// The runs of kBandRows that the gradient sums add up in the tensor cores, as far as the registers allow.
// Those sums are truncated, and beside float16's finer rounding a longer one would show.
constexpr int runs_at_once(int depth, bool recomputes, bool bfloat16) {
  return bfloat16 && !recomputes && depth > 32 ? 2 : 1;
}

constexpr int kWarpStateBytes = 336;  // for each warp of the gradient sums
constexpr int kOnesBytes = 512;       // of a second factor with which the tensor cores take plain sums

// A slice of a tile in shared memory.
constexpr int slice_bytes(int rows) { return rows * kSliceRowBytes; }

// What the output's kernel knows of each channel: y = scale * (z - center) + shift.
enum OutputConstant {
  kCenter,
  kOutputScale,
  kOutputShift,
  kResidualCenter,
  kResidualScale,
  kOutputConstants
};
// The input gradient's knows the first three too: dz = scale * g + slope * z + offset, or with z - center for
// z the centred offset. The rest is padding.
enum PackedConstant { kSlope = kOutputShift + 1, kOffset, kCenteredOffset, kPackedConstants = 8 };
constexpr int kConstantBytes = kSliceChannels * sizeof(float);
constexpr int kInputConstants = kOutputShift + 1;  // the first three, for a norm before the input

// A slice's weights and constants, as the input gradient's kernel copies them to shared memory.
// Their size keeps the next slice aligned to 512 bytes, as Hopper's tensor cores need.
constexpr int packed_weight_bytes(int depth) { return depth * kSliceRowBytes; }
constexpr int packed_bytes(int depth) {
  return packed_weight_bytes(depth) + kPackedConstants * kConstantBytes;
}

// A row of gradient sums has one for each input channel, then the plain sum as two floats, then padding.
constexpr int sums_pitch(int inputs) { return inputs + 8; }

// What is read beside the product's input and dy.
enum class Side { kNone, kResidual, kMask };

struct Shape {
  int rows, inputs, outputs;
  Side side;
  bool recomputes;     // backward computes the activation's argument again
  bool covariance;     // backward also sums the input's own products, as training needs
  bool two_gradients;  // backward adds a second dy
  bool normalizes;     // the input is another norm's, which is yet to be applied
  bool bfloat16;

  int depth() const;  // 0 if there are too many inputs
  constexpr int slices() const { return (outputs + kSliceChannels - 1) >> 5; }
  constexpr int groups() const { return (rows + kGroupRows - 1) >> 4; }
  int64_t mask_bytes() const { return int64_t(groups()) * slices() * kSliceRowBytes; }
};

// The free parameters of a tiling. Tests and tuning force some, and -1 leaves one to the rules.
struct TilingChoice {
  int slices = -1;     // that a block takes; for the input gradient, the most whose weights it keeps
  int row_warps = -1;  // warps that share a tile's rows, for the output and the input gradient
  int rows = -1;       // of a tile
  int stages = -1;     // tiles in shared memory, all but one of them on their way
  int sharing = -1;    // blocks on an SM
};
constexpr int kTilingFields = 5;

struct Tiling {
  int threads, slices, input_bands, row_warps, rows, stages;
  int tiles, stripes, blocks_across;
  Divider by_blocks_across, by_sms;
  // Bytes. The offsets are within a stage, which starts with the input's tile.
  int wide_offset, side_offset, second_offset, stage_bytes;
  bool streams_weights;  // the input gradient has no room for all of them at once
  int ring_bytes, shared_bytes;
  int input_table_offset;  // in shared memory, of the constants of a norm before the input

  LaunchShape launch_shape() const { return {stripes * blocks_across, threads, shared_bytes, 1, false}; }
};

// `forced` holds the fields of a TilingChoice for each Kernel, or nothing. Whatever is forced is brought to
// the nearest tiling that is right and that the device can run.
Tiling make_tiling(Kernel kernel, const Shape& shape, const DeviceLimits& limits,
                   std::span<const int64_t> forced);

}  // namespace fusedbn::conv1x1
