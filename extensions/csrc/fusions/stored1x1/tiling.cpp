// The constants come from `python tools/sweep_stored1x1.py tilings`.
#include "fusions/stored1x1/tiling.h"

#include <algorithm>
#include <stdexcept>

namespace fusedbn::stored1x1 {
namespace {

constexpr int kMostRowsInASum = 1 << 15;  // that a warp adds up in float32

int chosen(int forced, int otherwise, int least, int most) {
  return std::clamp(forced < 0 ? otherwise : forced, least, most);
}

// The part of `total` that makes the fewest parts of at most `most` as equal as they can be.
int even_part(int total, int most) { return int(ceil_div(total, ceil_div(total, most))); }

int room_for(int sharing, const DeviceLimits& limits) {
  return std::min(limits.shared_per_block, limits.shared_per_sm / sharing - 1024);
}

void add_stripes(Tiling& tiling, int blocks, int rows_of_a_warp) {
  const int stripes = std::max(blocks / tiling.blocks_across, 1);
  tiling.by_blocks_across = make_divider(tiling.blocks_across);
  tiling.span = std::min<int>(ceil_div(tiling.tiles, stripes), kMostRowsInASum / rows_of_a_warp);
  tiling.stripes = int(ceil_div(tiling.tiles, tiling.span));
}

// Wide blocks read whole rows, and dz least often. But an SM should hold nearly as many working warps as it
// can.
int best_warps(int bands, int resident) {
  const auto working = [&](int warps) { return double(resident / warps * bands) / ceil_div(bands, warps); };
  int best = 1;
  for (int warps = 2; warps <= std::min(bands, 9); ++warps)
    best = working(warps) > 0.88 * resident ? warps : best;
  return best;
}

}  // namespace

Tiling forward_tiling(const Shape& shape, const DeviceLimits& limits, const Choice& forced) {
  const int slices = int(ceil_div(shape.outputs, kSliceChannels));
  Tiling tiling = {{.threads = kWarpGroup, .rows = kForwardRows, .stages = kForwardStages}};
  tiling.slices = even_part(slices, chosen(forced.width, kMostForwardSlices, 1, kMostForwardSlices));
  tiling.blocks_across = int(ceil_div(slices, tiling.slices));
  tiling.tiles = int(ceil_div(shape.rows(), kForwardRows));
  const int packed = packed_bytes(tiling.slices), resident = forward_warps(tiling.slices) / 4;
  const int kept = int(ceil_div(shape.inputs, kStageChannels)) * packed;
  const auto blocks_with = [&](int bytes) {
    return std::min(limits.shared_per_sm / (bytes + 1024), resident);
  };
  // Streaming reads the weights again for each tile. That pays only if it lets a few tiles all run at once.
  const int64_t on_an_sm = ceil_div(int64_t(tiling.tiles) * tiling.blocks_across, limits.sms);
  const int keeping = blocks_with(kForwardStages * kInputBytes + kept);
  const bool crowds = on_an_sm <= 3 ? keeping < on_an_sm : keeping == 1 && on_an_sm < 8;
  tiling.streams_weights = keeping == 0 || (forced.slots < 0 ? crowds : forced.slots == 0);
  tiling.stage_bytes = kInputBytes + (tiling.streams_weights ? packed : 0);
  tiling.ring_bytes = kForwardStages * tiling.stage_bytes;
  tiling.shared_bytes = tiling.ring_bytes + (tiling.streams_weights ? 0 : kept);
  const int sharing = blocks_with(tiling.shared_bytes);
  if (sharing == 0) throw std::runtime_error("this GPU has too little shared memory");
  add_stripes(tiling, limits.sms * chosen(forced.sharing, sharing, 1, sharing), 8 * kGroupRows);
  return tiling;
}

Tiling backward_tiling(const Shape& shape, Before before, bool has_shortcut, const DeviceLimits& limits,
                       const Choice& forced) {
  Tiling tiling = {};
  tiling.slices = *std::ranges::lower_bound(kSlices, int(ceil_div(shape.outputs, kSliceChannels)));
  const int resident = backward_warps(tiling.slices, before, limits.max_cluster > 1),
            step = warps_work_alone(tiling.slices) ? 1 : 4;
  const int usual = step == 1 ? best_warps(shape.bands(), resident) : shape.bands() > 16 ? 4 : resident;
  const int most = chosen(forced.threads < 0 ? -1 : forced.threads / 32, usual, step, resident) / step;
  const int warps = step * even_part(int(ceil_div(shape.bands(), step)), most);
  tiling.threads = 32 * warps;
  tiling.blocks_across = int(ceil_div(shape.bands(), warps));
  tiling.pitch = (2 * warps + 1) * kChunkBytes;
  const int row_bytes = slice_bytes(tiling.slices) + tiling.pitch * (has_shortcut ? 2 : 1);
  int sharing = chosen(forced.sharing, resident, 1, resident / warps);
  const auto stages_of = [&](int rows) { return room_for(sharing, limits) / (rows * row_bytes); };
  while (sharing > 1 && stages_of(kMostBackwardRows) < (sharing > 2 ? 3 : 2)) --sharing;
  const bool is_short =
      forced.width == kBandRows || shape.positions <= kBandRows || stages_of(kMostBackwardRows) < 2;
  tiling.rows = is_short ? kBandRows : kMostBackwardRows;
  tiling.stages =
      std::min(chosen(forced.depth, kMostBackwardStages, 2, kMostBackwardStages), stages_of(tiling.rows));
  if (tiling.stages < 2) throw std::runtime_error("this GPU has too little shared memory");
  tiling.wide_offset = tiling.slices * slice_bytes(tiling.rows);
  tiling.side_offset = tiling.wide_offset + tiling.rows * tiling.pitch;
  tiling.stage_bytes = tiling.rows * row_bytes;
  tiling.shared_bytes = tiling.ring_bytes = tiling.stages * tiling.stage_bytes;
  tiling.by_tiles_in_sample = make_divider(ceil_div(shape.positions, tiling.rows));
  tiling.tiles = shape.samples * int(tiling.by_tiles_in_sample.divisor);
  add_stripes(tiling, limits.sms * sharing, tiling.rows);
  return tiling;
}

}  // namespace fusedbn::stored1x1
