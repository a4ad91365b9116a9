// The constants come from `python tools/sweep_convolution.py tilings` on an H100 and an H200.
#include "fusions/conv1x1/tiling.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace fusedbn::conv1x1 {
namespace {

constexpr int kReservedBytes = 1024;           // of shared memory, that the system keeps for each block
constexpr int kFewestStagesBesideWeights = 6;  // with fewer, the input gradient had better stream them

int at_most(int64_t value, int64_t limit) { return int(std::max<int64_t>(std::min(value, limit), 1)); }

int round_up(int value, int multiple) { return int(ceil_div(value, multiple)) * multiple; }

// The input gradient's warps: as many as fit, unless fewer fill the last round of tiles better.
int warps_for_even_rounds(const Shape& shape, int most, int sms) {
  const auto cost = [&](int warps) { return ceil_div(ceil_div(shape.groups(), warps), sms) * (warps + 1); };
  int best = most;
  for (int warps = most - 4; warps >= 4; warps -= 4) {
    if (cost(warps) < cost(best)) best = warps;
  }
  return best;
}

TilingChoice choose_for_input_gradient(const Shape& shape, int most_warps, const DeviceLimits& limits) {
  const int warps = warps_for_even_rounds(shape, most_warps, limits.sms),
            packed = packed_bytes(shape.depth());
  const int64_t to_keep =
      int64_t(shape.slices()) * packed + kFewestStagesBesideWeights * slice_bytes(warps * kGroupRows);
  // Warps that share streamed weights move in step. Those of small blocks take turns at the tensor cores.
  const TilingChoice small = {.slices = 0, .row_warps = 4, .stages = 4, .sharing = most_warps / 4};
  const int small_bytes = small.stages * (slice_bytes(4 * kGroupRows) + packed) + 2 * kReservedBytes;
  if (to_keep > limits.shared_per_block && small.sharing * small_bytes <= limits.shared_per_sm) return small;
  return {.slices = shape.slices(), .row_warps = warps, .stages = kMaxStages, .sharing = 1};
}

TilingChoice choose(Kernel kernel, const Shape& shape, const DeviceLimits& limits) {
  const int sms = limits.sms, depth = shape.depth(), warps = resident_warps(kernel, depth);
  // Long tiles spend least on barriers, but each SM should get a few.
  const int long_rows = int(std::bit_floor(unsigned(std::clamp(shape.rows / sms / 3, 64, 256))));
  const int rows = std::min(long_rows, 128);
  if (kernel == kMoments)
    return {.slices = 8, .rows = depth <= 64 ? long_rows : 128, .stages = 3, .sharing = 6};
  if (kernel == kGradientSums) {
    // The tensor cores take a tile's plain sums, so a long tile too is only for bfloat16.
    const bool is_long = depth == 64 && shape.bfloat16 && shape.side == Side::kNone && !shape.two_gradients &&
                         !shape.recomputes;
    return {.slices = 8, .rows = is_long ? std::max(long_rows, 128) : 128, .stages = 3, .sharing = 6};
  }
  if (kernel == kInputGradient) return choose_for_input_gradient(shape, warps, limits);
  const bool adds = shape.side == Side::kResidual;
  // Twelve or eight warps are best split into several blocks, unless the input is then read too often.
  const int most = !adds && depth > 64 && depth <= 192 ? 4 : std::min(warps, 8);
  const int slices = int(ceil_div(shape.slices(), ceil_div(shape.slices(), most)));
  const int row_warps = std::max(most / slices, 1);
  if (adds)
    return {
        .slices = slices, .row_warps = row_warps, .rows = depth <= 128 ? 32 : 128, .stages = 4, .sharing = 4};
  return {
      .slices = slices, .row_warps = row_warps, .rows = depth <= 64 ? rows : 64, .stages = 3, .sharing = 4};
}

TilingChoice with_forced(TilingChoice choice, std::span<const int64_t> forced) {
  int* const fields[] = {&choice.slices, &choice.row_warps, &choice.rows, &choice.stages, &choice.sharing};
  static_assert(std::size(fields) == kTilingFields);
  for (size_t field = 0; field < forced.size(); ++field) {
    if (forced[field] > 0) *fields[field] = int(forced[field]);
  }
  return choice;
}

// A warp for each band, in whole warp groups. Each block takes its share of the input's bands too, so that
// all blocks move as many bytes.
void assign_bands(Tiling& tiling, const Shape& shape, int input_bands, int most_slices, int most_warps) {
  do {
    ++tiling.blocks_across;
    tiling.slices = int(ceil_div(shape.slices(), tiling.blocks_across));
    tiling.input_bands = int(ceil_div(input_bands, tiling.blocks_across));
  } while (tiling.slices > most_slices || 2 * tiling.slices + tiling.input_bands > most_warps);
  tiling.threads = 32 * round_up(2 * tiling.slices + tiling.input_bands, 4);
}

void assign_warps(Tiling& tiling, Kernel kernel, const Shape& shape, const TilingChoice& choice) {
  const int most = resident_warps(kernel, shape.depth());
  if (kernel == kMoments) {
    assign_bands(tiling, shape, 0, choice.slices, most);
    tiling.rows = round_up(choice.rows, 2 * kBandRows);
  } else if (kernel == kGradientSums) {
    assign_bands(tiling, shape, shape.covariance ? int(ceil_div(shape.inputs, kBandChannels)) : 0,
                 choice.slices, most);
    // One copy brings a warp the masks of 8 groups.
    tiling.rows = round_up(std::min(choice.rows, 256),
                           kBandRows * runs_at_once(shape.depth(), shape.recomputes, shape.bfloat16));
  } else if (kernel == kOutput) {
    tiling.blocks_across = int(ceil_div(shape.slices(), at_most(choice.slices, most)));
    tiling.slices = int(ceil_div(shape.slices(), tiling.blocks_across));
    tiling.row_warps = at_most(choice.row_warps, most / tiling.slices);
    tiling.threads = 32 * tiling.slices * tiling.row_warps;
    tiling.rows = round_up(choice.rows, kGroupRows * tiling.row_warps);
  } else {
    tiling.blocks_across = 1;
    tiling.row_warps = round_up(at_most(choice.row_warps, most), 4);
    tiling.slices = 1;
    tiling.streams_weights = choice.slices < shape.slices();
    tiling.threads = 32 * tiling.row_warps;
    tiling.rows = tiling.row_warps * kGroupRows;
  }
}

void lay_out_shared(Tiling& tiling, Kernel kernel, const Shape& shape) {
  const int depth = shape.depth(), wide = tiling.slices * slice_bytes(tiling.rows);
  const int side = shape.side == Side::kMask       ? round_up(wide / kGroupRows, 512)
                   : shape.side == Side::kResidual ? wide
                                                   : 0;
  tiling.wide_offset = kernel == kInputGradient ? 0 : depth / kSliceChannels * slice_bytes(tiling.rows);
  tiling.side_offset = tiling.wide_offset + (kernel == kGradientSums || kernel == kInputGradient ? wide : 0);
  const int streamed = tiling.streams_weights ? packed_bytes(depth) : 0;
  const int64_t kept = tiling.streams_weights ? 0 : int64_t(shape.slices()) * packed_bytes(depth);
  const int beside[kKernels] = {0, side, side, streamed};
  const int pivot_bytes = depth * 2 + 32;  // and a flag for each warp
  const int after_ring[kKernels] = {
      0, tiling.slices * kOutputConstants * kConstantBytes,
      kOnesBytes + kWarpStateBytes * resident_warps(kernel, depth) + pivot_bytes,
      int(std::min<int64_t>(kept, 1 << 30))};
  tiling.second_offset = tiling.side_offset + beside[kernel];
  tiling.stage_bytes = tiling.second_offset + (kernel == kGradientSums && shape.two_gradients ? wide : 0);
  tiling.ring_bytes = tiling.stages * tiling.stage_bytes;
  tiling.shared_bytes = tiling.input_table_offset = tiling.ring_bytes + after_ring[kernel];
  if (shape.normalizes) tiling.shared_bytes += kInputConstants * depth * int(sizeof(float));
}

// Gives up one thing that takes shared memory, the least useful first. False if nothing is left.
bool shrink(TilingChoice& choice, const Tiling& tiling, Kernel kernel) {
  if (kernel == kInputGradient) {
    if (choice.stages > kFewestStagesBesideWeights) return --choice.stages;
    if (choice.sharing > 1) return --choice.sharing;
    if (!tiling.streams_weights) return choice.slices = 0, choice.stages = kMaxStages;
    return choice.stages > 2 && --choice.stages;
  }
  if (choice.stages > 3 || (choice.stages > 2 && choice.sharing > 1)) return --choice.stages;
  if (choice.sharing > 1) return --choice.sharing, choice.stages = 3;
  if (choice.stages > 2) return --choice.stages;
  if (choice.rows > kGroupRows) return choice.rows /= 2;
  if (kernel == kOutput && tiling.row_warps > 1) return choice.row_warps = tiling.row_warps - 1;
  return tiling.slices > 1 && (choice.slices = tiling.slices - 1);
}

}  // namespace

int Shape::depth() const {
  const int* const found = std::ranges::lower_bound(kDepths, inputs);
  return found == std::end(kDepths) ? 0 : *found;
}

Tiling make_tiling(Kernel kernel, const Shape& shape, const DeviceLimits& limits,
                   std::span<const int64_t> forced) {
  TilingChoice choice = choose(kernel, shape, limits);
  if (!forced.empty()) choice = with_forced(choice, forced.subspan(kernel * kTilingFields, kTilingFields));
  choice.stages = std::clamp(choice.stages, 2, kMaxStages);
  Tiling tiling;
  while (true) {
    tiling = {.stages = choice.stages};
    assign_warps(tiling, kernel, shape, choice);
    lay_out_shared(tiling, kernel, shape);
    choice.sharing = at_most(choice.sharing, 32 * resident_warps(kernel, shape.depth()) / tiling.threads);
    const int room =
        std::min(limits.shared_per_block, limits.shared_per_sm / choice.sharing - kReservedBytes);
    if (tiling.shared_bytes <= room) break;
    if (!shrink(choice, tiling, kernel)) throw std::runtime_error("this GPU has too little shared memory");
  }
  tiling.by_blocks_across = make_divider(tiling.blocks_across);
  tiling.by_sms = make_divider(limits.sms);
  tiling.tiles = int(ceil_div(shape.rows, tiling.rows));
  const int stripes = at_most(limits.sms * choice.sharing / tiling.blocks_across, tiling.tiles);
  // No more stripes than shorten the longest.
  tiling.stripes = int(ceil_div(tiling.tiles, ceil_div(tiling.tiles, stripes)));
  return tiling;
}

}  // namespace fusedbn::conv1x1
