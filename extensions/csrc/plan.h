// (problem, device limits) -> launch plan. A pure host function.
#pragma once

#include <cstdint>
#include <numeric>

#include "math/divider.h"
#include "math/moments.h"

namespace fusedbn {

constexpr int kChunkBytes = 16;  // every access to a full-size tensor is one aligned chunk
constexpr int kMaxThreads = 512;
constexpr int kLanesPerRound = 4;  // of a block's reduction, which bounds its scratch memory
constexpr int kTableValues = 5, kChannelValues = 9;  // in shared memory for each of a block's columns

// Threads that the kernels' register use lets an SM hold.
constexpr int resident_threads(bool planar, int element_bytes) {
  return planar && element_bytes < 8 ? 768 : kMaxThreads;
}

struct Problem {
  // Channels-last memory has a plane of 1, and every position in `batch`. Planes that are only applied may be
  // walked as interleaved too, with a column for each of their elements.
  int64_t batch, channels, plane;
  bool planar;
  int element_bytes;
  int tensors;     // read in both phases: x, and in backward dy
  int side_bytes;  // per chunk, read in one phase only: a residual or a mask, and a second dy
  bool reduces, applies;
};

constexpr int lanes_of(const Problem& problem) { return kChunkBytes / problem.element_bytes; }
constexpr int sums_bytes(const Problem& problem) { return problem.element_bytes == 8 ? 32 : 16; }
constexpr int slot_bytes(int threads, const Problem& problem) {
  return threads * problem.tensors * kChunkBytes;
}

// The tensor as the walkers see it.
struct Matrix {
  int64_t columns;  // the channels, or a multiple where rows are joined to fill whole chunks
  int64_t items;    // per stripe: chunks if planar, rows if interleaved
};

constexpr Matrix matrix_of(const Problem& problem) {
  const int64_t lanes = lanes_of(problem);
  if (problem.planar) {
    const int64_t latest_start = lanes - std::gcd(problem.plane, lanes);  // of a plane within a chunk
    return {problem.channels, problem.batch * ceil_div(latest_start + problem.plane, lanes)};
  }
  const int64_t joined = lanes / std::gcd(problem.channels * problem.plane, lanes);
  return {problem.channels * problem.plane * joined, ceil_div(problem.batch, joined)};
}

struct DeviceLimits {
  int sms;
  int shared_per_block, shared_per_sm, threads_per_sm;
  int max_cluster;  // 1 without clusters
  bool cooperative;
  int64_t l2_bytes;
};

// How the blocks that share a stripe of channels, a team, wait for each other's sums.
enum class Schedule { kBlock, kCluster, kGrid, kSplit };

// kEarlySuccessor lets the next launch be set up before this one ends.
enum Hints { kEvictLoads = 1, kEarlySuccessor = 2 };

// The free parameters of a plan. Tests and tuning force some, and -1 leaves one to the planner.
struct Choice {
  int schedule = -1;
  int threads = -1;
  int width = -1;  // chunks across a stripe of interleaved memory
  int team = -1;
  int teams = -1;  // that run at once; each takes one stripe after another
  int slots = -1;  // chunks of each tensor that a thread keeps in shared memory
  int depth = -1;  // copies that it has in flight: 4 or 8
  int hints = -1;
  int sharing = -1;  // blocks that the ring leaves room for on an SM
};

constexpr int Choice::* kChoiceFields[] = {&Choice::schedule, &Choice::threads, &Choice::width,
                                           &Choice::team,     &Choice::teams,   &Choice::slots,
                                           &Choice::depth,    &Choice::hints,   &Choice::sharing};

struct Plan {
  Schedule schedule;
  int threads, width, team, teams, slots, depth, hints;

  bool planar;
  int channels;
  int columns;  // of the Matrix
  int stripes;
  int64_t plane, elements;
  int64_t items;      // of the Matrix
  Count count;        // of values in a channel
  int rows;           // of a block's threads
  bool team_by_team;  // the order of the blocks; otherwise rank by rank
  Divider by_chunks_per_plane, by_width, by_team_rows, by_block_order, by_plane, by_channels;
  uint32_t whole_chunks, chunks_in_last_row;
  uint32_t whole_mask_bytes;  // those that lie in whole 4-byte words
  bool ragged;                // some chunk is only partly in its plane or in the tensor
  int group;                  // threads that add up one column together

  // Byte offsets in shared memory, after the ring. The side ring and the scratch memory take turns.
  int scratch_offset, table_offset, channels_offset, shared_bytes;
  int64_t partial_bytes;  // global memory for the blocks' sums
};

struct LaunchShape {
  int blocks, threads, shared_bytes;
  int cluster;
  bool cooperative;
};

// Whatever is forced is brought to the nearest plan that is right and that the device can run.
Plan make_plan(const Problem& problem, const DeviceLimits& limits, const Choice& forced = {});

}  // namespace fusedbn
