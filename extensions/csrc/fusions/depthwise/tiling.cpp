#include "fusions/depthwise/tiling.h"

#include <algorithm>
#include <stdexcept>

namespace fusedbn::depthwise {
namespace {

constexpr int kMostStripsInASum = 512;   // that a thread adds up in float32
constexpr int kScratchPerThread = 64;    // bytes, for the block's sums
constexpr int kMostStrips = 8;           // across a tile
constexpr double kShareOfLoading = 0.3;  // in a block's instructions
constexpr double kColumnsToStart = 1.5;  // what starting on a row costs

struct Wish {
  int threads, strips, passes;
  int most_rows = kThreads / kWords;  // at once
};

int chosen(int forced, int otherwise, int most) {
  return std::clamp(forced < 0 ? otherwise : forced, 1, most);
}

// The most rows of the source that lie under this many consecutive rows of the result.
int rows_under(const Tiling& tiling, const Stencil& stencil, int rows) {
  const int height = tiling.by_height.divisor, samples = (rows - 1) / height, rest = (rows - 1) % height;
  int most = stencil.window;
  for (int first = 0; first < height; ++first) {
    const bool wraps = first + rest >= height;
    const int end = tiling.reach(stencil, first + rest - wraps * height).end;
    most =
        std::max(most, (samples + wraps) * tiling.source_height + end - tiling.reach(stencil, first).first);
  }
  return most;
}

RingShape add_ring(Tiling& tiling, const Shape& shape, int rows, int columns, int tensor_columns) {
  const int copied = std::min(columns, tensor_columns), offset = tiling.shared_bytes;
  tiling.shared_bytes += rows * columns * kStripeBytes;
  return {offset,
          rows * columns * kStripeBytes,
          columns * kStripeBytes,
          columns,
          tensor_columns,
          tiling.threads / kStripeChunks / copied,
          uint32_t(tensor_columns) * shape.channels * shape.element_bytes,
          make_divider(rows),
          make_divider(copied)};
}

int strips_across(const Shape& shape, const Stencil& stencil) {
  return ceil_div(stencil.backward ? shape.padding[1] % shape.stride + shape.input[1] : shape.output[1],
                  stencil.strip());
}

// All but the parts.
Tiling lay_out(const Shape& shape, const Stencil& stencil, bool reads_result, const Wish& wish) {
  const int* const result = stencil.backward ? shape.input : shape.output;
  const int* const source = stencil.backward ? shape.output : shape.input;
  const int across = strips_across(shape, stencil), tiles = ceil_div(across, wish.strips);
  const int strips = ceil_div(across, tiles),
            rows_at_once = std::min(wish.threads / kWords / strips, wish.most_rows);
  const int tables = (kTableRows + shape.window * shape.window) * kTableRowBytes;
  Tiling tiling = {.channels = shape.channels,
                   .threads = wish.threads,
                   .shared_bytes = tables,
                   .rows = shape.samples * result[0],
                   .columns = result[1],
                   .pitch = uint32_t(result[1]) * shape.channels * shape.element_bytes,
                   .source_height = source[0],
                   .padding = {shape.padding[0], shape.padding[1]},
                   .rows_at_once = rows_at_once,
                   .rows_in_step = rows_at_once * wish.passes,
                   .by_height = make_divider(result[0]),
                   .by_source_height = make_divider(source[0]),
                   .by_stripes = make_divider(ceil_div(shape.channels * shape.element_bytes, kStripeBytes)),
                   .by_tiles = make_divider(tiles),
                   .by_strips = make_divider(strips)};
  const int held = 2 * tiling.rows_in_step;  // One step arrives while another is computed.
  tiling.source = add_ring(tiling, shape, rows_under(tiling, stencil, held),
                           (strips - 1) * stencil.pitch() + stencil.span(), source[1]);
  if (reads_result) tiling.shared_bytes += tiling.second_source = tiling.shared_bytes - tables;
  if (stencil.backward) tiling.input = add_ring(tiling, shape, held, strips * stencil.strip(), result[1]);
  tiling.shared_bytes = std::max(tiling.shared_bytes, tables + wish.threads * kScratchPerThread);
  return tiling;
}

int resident_blocks(const Tiling& tiling, const Stencil& stencil, const DeviceLimits& limits) {
  const int threads = std::min(stencil.most_threads() * stencil.resident_blocks(), limits.threads_per_sm);
  return std::min(threads / tiling.threads, limits.shared_per_sm / (tiling.shared_bytes + 1024));
}

bool copies_rows(const Tiling& tiling, const Stencil& stencil) {
  return tiling.source.rows_at_once > 0 && (!stencil.backward || tiling.input.rows_at_once > 0);
}

// The kernels are bound by their instructions. So the best width of a tile leaves the fewest groups idle, and
// loads the fewest columns twice.
int best_strips(const Stencil& stencil, int across, int threads) {
  int best = 1;
  double least = INFINITY;
  for (int strips = 1; strips <= std::min(across, kMostStrips); ++strips) {
    const int tiles = ceil_div(across, strips), columns = (strips - 1) * stencil.pitch() + stencil.span();
    if (std::max(columns, strips * stencil.strip()) > threads / kStripeChunks) break;
    const double again =
        double(columns - strips * stencil.pitch()) * (tiles - 1) / (across * stencil.pitch());
    const double cost =
        (1 + kShareOfLoading * again + kColumnsToStart / columns) * tiles / (threads / kWords / strips);
    if (cost < least) least = cost, best = strips;
  }
  return best;
}

}  // namespace

Tiling make_tiling(const Shape& shape, bool backward, bool reads_result, const DeviceLimits& limits,
                   const Choice& forced) {
  const Stencil stencil = {shape.window, shape.stride, backward};
  const int threads = std::max(chosen(forced.threads, kThreads, stencil.most_threads()) / 32 * 32, 128);
  Wish wish = {
      threads,
      chosen(forced.width, best_strips(stencil, strips_across(shape, stencil), threads), kMostStrips),
      chosen(forced.slots, 4, 4)};
  Tiling tiling;
  while (true) {
    tiling = lay_out(shape, stencil, reads_result, wish);
    // Longer steps have fewer barriers, but are not worth a block's place on the SM.
    const bool crowds = forced.slots < 0 && wish.passes > 1 &&
                        resident_blocks(tiling, stencil, limits) < stencil.resident_blocks();
    if (!copies_rows(tiling, stencil)) {
      --wish.strips;
    } else if (!crowds && tiling.shared_bytes <= limits.shared_per_block) {
      break;
    } else if (wish.passes > 1) {
      wish.passes /= 2;
    } else if (tiling.rows_at_once > 1) {
      wish.most_rows = tiling.rows_at_once / 2;
    } else if (wish.strips > 1) {
      --wish.strips;
    } else {
      throw std::runtime_error("the GPU has too little shared memory for a depthwise convolution");
    }
  }
  const int resident = resident_blocks(tiling, stencil, limits);
  const int blocks = limits.sms * chosen(forced.sharing, resident, 64);
  const int parts = std::max<int>(blocks / (tiling.by_stripes.divisor * tiling.by_tiles.divisor), 1);
  const int passes =
      std::min<int>(ceil_div(ceil_div(tiling.rows, parts), tiling.rows_at_once), kMostStripsInASum);
  tiling.rows_in_part = passes * tiling.rows_at_once;
  tiling.parts = ceil_div(tiling.rows, tiling.rows_in_part);
  return tiling;
}

}  // namespace fusedbn::depthwise
