// How the depthwise kernels divide their work. A pure host function.
//
// Both directions compute a *result* from windows of a *source*: z from x in forward, and dx from dz in
// backward. Rows are counted through the whole batch. A block takes a *stripe* of the channels and a *tile*
// of the columns, and walks down one *part* of the rows, a few in each step. Each *group* of its threads
// computes a *strip* of neighbouring positions, and each thread one 32-bit word of every position.
#pragma once

#include "plan.h"

namespace fusedbn::depthwise {

constexpr int kThreads = 256;  // at most
constexpr int kWords = 16;     // in a stripe, and so the threads of a group
constexpr int kStripeBytes = 4 * kWords, kStripeChunks = kStripeBytes / kChunkBytes;
constexpr int kWindows[] = {3, 5, 7};

// Shared memory starts with these values of each channel, and then the weights.
enum TableRow {
  kCenterBefore,
  kScaleBefore,
  kShiftBefore,
  kCenterAfter,
  kScaleAfter,
  kShiftAfter,
  kGradMeanAfter,
  kAlongAfter,
  kTableRows
};
constexpr int kTableRowBytes = 2 * kWords * sizeof(float);

struct Stencil {
  int window, stride;
  bool backward;

  // An odd length keeps a warp's two groups in different banks of shared memory. But backward must know as it
  // is compiled which weights meet which column, so there each strip starts at a multiple of the stride.
  constexpr int strip() const { return backward && stride == 2 ? 8 : 7; }
  // Columns of the source: from one strip's first to the next one's, and under one strip.
  constexpr int pitch() const { return backward ? strip() / stride : strip() * stride; }
  constexpr int span() const { return backward ? pitch() + behind() : pitch() - stride + window; }
  constexpr int behind() const { return (window - 1) / stride; }
  // Each weight's gradient takes a register for each channel, so an SM holds fewer threads of a large window.
  constexpr int most_threads() const { return backward && window == 5 ? kThreads / 2 : kThreads; }
  constexpr int resident_blocks() const { return !backward || window == 3 ? 2 : window == 5 ? 3 : 1; }
};

struct Shape {
  int samples, channels, element_bytes;
  int input[2], output[2], padding[2];
  int window, stride;
};

// The latest rows of a tensor in shared memory. Each new row takes the place of the oldest.
struct RingShape {
  int offset, bytes, pitch;  // the last from row to row
  int columns, tensor_columns;
  int rows_at_once;  // that the block's threads copy
  uint32_t tensor_pitch;
  Divider by_rows, by_copied_columns;
};

// The rows that a step may read, and the first that it does not.
struct RowRange {
  int first, end;
};

struct Tiling {
  int channels, threads, shared_bytes;
  int rows, columns;  // of the result
  uint32_t pitch;     // in bytes, from one of them to the next
  int source_height, padding[2];
  int rows_at_once, rows_in_step, rows_in_part;
  int parts;
  Divider by_height, by_source_height, by_stripes, by_tiles, by_strips;
  RingShape source, input;  // only backward has a ring for the input
  int second_source;        // in backward: from the ring of the gradient to that of z, in bytes

  constexpr int teams() const { return parts * by_tiles.divisor; }  // blocks that share a stripe
  constexpr int blocks() const { return teams() * by_stripes.divisor; }
  // The rows of its own sample that one row of the result reads.
  constexpr RowRange reach(const Stencil& stencil, int row) const {
    const auto inside = [&](int place) {
      return place < 0 ? 0 : place > source_height ? source_height : place;
    };
    const int stride = stencil.stride, padded = row + padding[0], top = row * stride - padding[0];
    if (!stencil.backward) return {inside(top), inside(top + stencil.window)};
    return {inside((padded + stride - stencil.window) / stride), inside(padded / stride + 1)};
  }
};

// `reads_result`: backward needs z too. `forced` may give the threads, the blocks `sharing` an SM, the strips
// across a tile as `width`, and as `slots` the strips that a group takes in a step.
Tiling make_tiling(const Shape& shape, bool backward, bool reads_result, const DeviceLimits& limits,
                   const Choice& forced = {});

}  // namespace fusedbn::depthwise
