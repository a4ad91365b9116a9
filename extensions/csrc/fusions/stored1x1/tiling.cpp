// The constants come from `python tools/sweep_stored1x1.py tilings`.
#include "fusions/stored1x1/tiling.h"

#include <algorithm>
#include <stdexcept>

namespace fusedbn::stored1x1 {
namespace {

constexpr int kWarpGroup = 128;           // threads
constexpr int kMostRowsInASum = 1 << 15;  // that a warp adds up in float32

int chosen(int forced, int otherwise, int least, int most) {
  return std::clamp(forced < 0 ? otherwise : forced, least, most);
}

// The part of `total` that makes the fewest parts of at most `most` as equal as they can be.
int even_part(int total, int most) { return int(ceil_div(total, ceil_div(total, most))); }

int room_for(int sharing, const DeviceLimits& limits) {
  return std::min(limits.shared_per_block, limits.shared_per_sm / sharing - 1024);
}

void add_ring(Tiling& tiling, int wanted, int room, int after_ring, const DeviceLimits& limits) {
  tiling.stages = std::min(wanted, (room - after_ring) / tiling.stage_bytes);
  if (tiling.stages < 2) throw std::runtime_error("this GPU has too little shared memory");
  tiling.ring_bytes = tiling.stages * tiling.stage_bytes;
  tiling.shared_bytes = tiling.ring_bytes + after_ring;
  tiling.by_blocks_across = make_divider(tiling.blocks_across);
  tiling.by_sms = make_divider(limits.sms);
}

void add_stripes(Tiling& tiling, int blocks, int longest) {
  const int stripes = std::max(blocks / tiling.blocks_across, 1);
  tiling.span = std::min<int>(ceil_div(tiling.tiles, stripes), longest);
  tiling.stripes = int(ceil_div(tiling.tiles, tiling.span));
}

}  // namespace

Tiling forward_tiling(const Shape& shape, const DeviceLimits& limits, const Choice& forced) {
  const int slices = int(ceil_div(shape.outputs, kSliceChannels));
  Tiling tiling = {};
  tiling.slices = even_part(slices, chosen(forced.width, kMostForwardSlices, 1, kMostForwardSlices));
  tiling.blocks_across = int(ceil_div(slices, tiling.slices));
  const bool is_small = ceil_div(shape.rows(), 128) * tiling.blocks_across < limits.sms;
  tiling.threads =
      kWarpGroup * chosen(forced.threads / kWarpGroup - (forced.threads < 0), is_small ? 1 : 2, 1, 2);
  tiling.rows = tiling.threads / 32 * kGroupRows;
  tiling.tiles = int(ceil_div(shape.rows(), tiling.rows));
  const int resident = 32 * forward_warps(tiling.slices) / tiling.threads;
  const int needed =
      int(std::min<int64_t>(ceil_div(int64_t(tiling.tiles) * tiling.blocks_across, limits.sms), resident));
  int sharing = chosen(forced.sharing, needed, 1, resident);
  const int packed = packed_bytes(tiling.slices), input = slice_bytes(tiling.rows);
  while (sharing > 1 && room_for(sharing, limits) < 3 * (input + packed)) --sharing;
  const int room = room_for(sharing, limits);
  const int64_t kept = int64_t(shape.input_slices()) * packed;
  add_stripes(tiling, limits.sms * sharing, kMostRowsInASum / kGroupRows / 8);
  tiling.streams_weights = forced.slots == 0 || kept + 4 * input > room;
  tiling.wide_offset = input;
  tiling.stage_bytes = input + (tiling.streams_weights ? packed : 0);
  add_ring(tiling, chosen(forced.depth, conv1x1::kMaxStages, 2, conv1x1::kMaxStages), room,
           tiling.streams_weights ? 0 : int(kept), limits);
  // The ring ends as scratch memory for the moments.
  tiling.shared_bytes = std::max(tiling.shared_bytes, tiling.threads * tiling.slices * 16);
  return tiling;
}

Tiling backward_tiling(const Shape& shape, bool has_shortcut, const DeviceLimits& limits,
                       const Choice& forced) {
  Tiling tiling = {};
  tiling.slices = *std::ranges::lower_bound(kSlices, int(ceil_div(shape.outputs, kSliceChannels)));
  const int resident = backward_warps(tiling.slices) / 4, groups = int(ceil_div(shape.input_slices(), 2));
  const int most = chosen(forced.threads / kWarpGroup - (forced.threads < 0),
                          tiling.slices == 1 ? 1 : resident, 1, resident);
  const int own = even_part(groups, most), input_slices = std::min(2 * own, shape.input_slices());
  tiling.threads = kWarpGroup * own;
  tiling.blocks_across = int(ceil_div(groups, own));
  int sharing = chosen(forced.sharing, resident, 1, resident / own);
  const int slices_in_stage = tiling.slices + input_slices * (has_shortcut ? 2 : 1);
  const auto stages_of = [&](int rows) {
    return room_for(sharing, limits) / slices_in_stage / slice_bytes(rows);
  };
  while (sharing > 1 && stages_of(kBandRows) < 3) --sharing;
  // Long tiles spend least on barriers, but each block should get a few.
  const int64_t share = int64_t(shape.rows()) * tiling.blocks_across / (limits.sms * sharing);
  tiling.rows =
      chosen(forced.width, int(std::min<int64_t>(share / 8, 128)), kBandRows, 256) / kBandRows * kBandRows;
  while (tiling.rows > kBandRows && stages_of(tiling.rows) < (forced.width < 0 ? 4 : 2))
    tiling.rows -= kBandRows;
  tiling.rows = kBandRows * even_part(int(ceil_div(shape.positions, kBandRows)), tiling.rows / kBandRows);
  tiling.by_tiles_in_sample = make_divider(ceil_div(shape.positions, tiling.rows));
  tiling.tiles = shape.samples * int(tiling.by_tiles_in_sample.divisor);
  tiling.wide_offset = tiling.slices * slice_bytes(tiling.rows);
  tiling.side_offset = tiling.wide_offset + input_slices * slice_bytes(tiling.rows);
  tiling.stage_bytes = slices_in_stage * slice_bytes(tiling.rows);
  add_ring(tiling, chosen(forced.depth, 4, 2, conv1x1::kMaxStages), room_for(sharing, limits), 0, limits);
  add_stripes(tiling, limits.sms * sharing, kMostRowsInASum / tiling.rows);
  return tiling;
}

}  // namespace fusedbn::stored1x1
