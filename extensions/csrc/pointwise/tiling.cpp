// The constants come from `python -m tools.sweep_convolution` on an H100.
#include "pointwise/tiling.h"

#include <algorithm>
#include <stdexcept>

namespace fusedbn::pointwise {
namespace {

constexpr int kReservedBytes = 1024;  // of shared memory, that the system keeps for each block
// Tensor cores truncate as they add, so a block's gradient sums must not grow long.
constexpr int kMaxSummedRows = 8192;

int at_most(int64_t value, int64_t limit) { return int(std::max<int64_t>(std::min(value, limit), 1)); }

TilingChoice choose(Kernel kernel, const Shape& shape) {
  const int warps = resident_warps(kernel, shape.depth());
  if (kernel == kInputGradient) return {.slices = 2, .row_warps = 4, .stages = 3, .sharing = warps / 4};
  if (kernel == kGradientSums) return {.slices = warps, .rows = 64, .stages = 4, .sharing = 4};
  const int slices = int(ceil_div(shape.slices(), ceil_div(shape.slices(), 8)));
  const int row_warps = std::max(std::min(warps, 8) / slices, 1);
  return {.slices = slices, .row_warps = row_warps, .rows = 64, .stages = 4, .sharing = 4};
}

TilingChoice with_forced(TilingChoice choice, std::span<const int64_t> forced) {
  int* const fields[] = {&choice.slices, &choice.row_warps, &choice.rows, &choice.stages, &choice.sharing};
  static_assert(std::size(fields) == kTilingFields);
  for (size_t field = 0; field < forced.size(); ++field) {
    if (forced[field] > 0) *fields[field] = int(forced[field]);
  }
  return choice;
}

void assign_warps(Tiling& tiling, Kernel kernel, const Shape& shape, const TilingChoice& choice) {
  const int depth = shape.depth(), most = resident_warps(kernel, depth);
  int row_multiple = kGroupRows;
  if (kernel == kInputGradient) {
    tiling.blocks_across = 1;
    tiling.row_warps = at_most(choice.row_warps, most);
    tiling.slices = at_most(std::min(choice.slices, 8), shape.slices());
    tiling.threads = 32 * tiling.row_warps;
    tiling.rows = tiling.row_warps * groups_per_warp(depth) * kGroupRows;
    return;
  }
  if (kernel == kGradientSums) {
    // Each block takes its share of the input's slices too, so that all blocks move as many bytes.
    const int input_slices = shape.covariance ? int(ceil_div(shape.inputs, kSliceChannels)) : 0;
    tiling.row_warps = parts_of(depth);
    const int room = std::clamp(choice.slices, 2, most / tiling.row_warps);
    do {
      ++tiling.blocks_across;
      tiling.slices = int(ceil_div(shape.slices(), tiling.blocks_across));
      tiling.input_slices = int(ceil_div(input_slices, tiling.blocks_across));
    } while (tiling.slices + tiling.input_slices > room);
  } else {
    tiling.blocks_across = int(ceil_div(shape.slices(), at_most(choice.slices, most)));
    tiling.slices = int(ceil_div(shape.slices(), tiling.blocks_across));
    tiling.row_warps = at_most(choice.row_warps, most / tiling.slices);
    row_multiple *= tiling.row_warps;
  }
  tiling.threads = 32 * (tiling.slices + tiling.input_slices) * tiling.row_warps;
  tiling.rows = int(ceil_div(std::max(choice.rows, 1), row_multiple)) * row_multiple;
}

void lay_out_shared(Tiling& tiling, Kernel kernel, const Shape& shape) {
  const int depth = shape.depth(), wide = tiling.slices * slice_bytes(tiling.rows);
  const int mask = tiling.slices * slice_bytes(tiling.rows / kGroupRows);
  if (kernel == kInputGradient) {
    tiling.side_offset = wide;
    tiling.stage_bytes = wide + tiling.slices * packed_bytes(depth);
    tiling.shared_bytes = tiling.stages * tiling.stage_bytes;
    return;
  }
  const bool sums = kernel == kGradientSums;
  const int side = shape.side == Side::kMask ? mask : shape.side == Side::kResidual ? wide : 0;
  tiling.wide_offset = depth / kSliceChannels * slice_bytes(tiling.rows);
  tiling.side_offset = tiling.wide_offset + (sums ? wide : 0);
  tiling.stage_bytes = tiling.side_offset + (kernel == kMoments ? 0 : side);
  tiling.constants_offset = tiling.stages * tiling.stage_bytes;
  tiling.pivots_offset = tiling.constants_offset + tiling.slices * kForwardConstants * kConstantBytes;
  tiling.weights_offset = tiling.pivots_offset + depth * 2;
  const bool shares_weights = sums && shape.replays && !sums_hold_weights(depth);
  tiling.shared_bytes =
      tiling.weights_offset + (shares_weights ? tiling.slices * packed_weight_bytes(depth) : 0);
}

// Gives up one thing that takes shared memory, the least useful first. False if nothing is left.
bool shrink(TilingChoice& choice, const Tiling& tiling, Kernel kernel) {
  const bool rows_follow_warps = kernel == kInputGradient;
  if (choice.stages > 3) return --choice.stages;
  if (choice.sharing > 1) return --choice.sharing;
  if (!rows_follow_warps && choice.rows > 2 * kGroupRows) return choice.rows /= 2;
  if (rows_follow_warps && tiling.slices > 1) return choice.slices = tiling.slices - 1;
  if (choice.stages > 2) return --choice.stages;
  if (kernel != kGradientSums && tiling.row_warps > 1) return choice.row_warps = tiling.row_warps - 1;
  if (choice.rows > kGroupRows) return choice.rows = kGroupRows;
  return tiling.slices > 1 && (choice.slices = tiling.slices + tiling.input_slices - 1);
}

}  // namespace

int Shape::depth() const {
  const int* const found = std::ranges::lower_bound(kDepths, inputs);
  return found == std::end(kDepths) ? 0 : *found;
}

Tiling make_tiling(Kernel kernel, const Shape& shape, const DeviceLimits& limits,
                   std::span<const int64_t> forced) {
  TilingChoice choice = choose(kernel, shape);
  if (!forced.empty()) choice = with_forced(choice, forced.subspan(kernel * kTilingFields, kTilingFields));
  choice.stages = std::clamp(choice.stages, 2, kMaxStages);
  Tiling tiling;
  while (true) {
    tiling = {.stages = choice.stages};
    assign_warps(tiling, kernel, shape, choice);
    lay_out_shared(tiling, kernel, shape);
    // Each of an SM's four schedulers has registers of its own, but blocks spread their warps over them.
    choice.sharing = at_most(choice.sharing, 32 * resident_warps(kernel, shape.depth()) / tiling.threads);
    const int room =
        std::min(limits.shared_per_block, limits.shared_per_sm / choice.sharing - kReservedBytes);
    if (tiling.shared_bytes <= room) break;
    if (!shrink(choice, tiling, kernel)) throw std::runtime_error("this GPU has too little shared memory");
  }
  tiling.tiles = int(ceil_div(shape.rows, tiling.rows));
  int64_t stripes = at_most(limits.sms * choice.sharing / tiling.blocks_across, tiling.tiles);
  if (kernel == kGradientSums) stripes *= ceil_div(shape.rows, stripes * kMaxSummedRows);
  // No more stripes than shorten the longest.
  tiling.stripes = int(ceil_div(tiling.tiles, ceil_div(tiling.tiles, stripes)));
  return tiling;
}

}  // namespace fusedbn::pointwise
