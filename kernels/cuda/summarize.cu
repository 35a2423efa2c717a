#include <algorithm>
#include <type_traits>

#include "kernels/cuda/summarize.h"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kMaxBlocksPerJob = 1 << 14;
constexpr int kCellSize = Summary::kCellSize;
constexpr uint8_t kBothFlags = Summary::kShows | Summary::kMatters;

struct JobList {
  // This many jobs fit the 4 KiB of a kernel's arguments.
  static constexpr size_t kCapacity = 4096 / sizeof(SummaryJob);
  SummaryJob jobs[kCapacity];
};

// Returns the flags of the elements in a word. `hidden` is a word of elements that hide their
// scores.
template <typename Bits>
ATTND_DEVICE uint32_t FlagsOf(uint32_t word, uint32_t hidden) {
  bool matters;
  if constexpr (sizeof(Bits) == 1) {
    matters = ((word - 0x01010101) & ~word & 0x80808080) != 0;  // Some byte is 0.
  } else {
    matters = (word & (sizeof(Bits) == 2 ? 0x7fff7fff : 0x7fffffff)) != 0;  // -0 adds nothing.
  }
  return (word != hidden ? Summary::kShows : 0) | (matters ? Summary::kMatters : 0);
}

// One warp reads a cell, in chunks of 16 bytes or element by element. It stops once both flags are
// set, which for most biases is after the first rows.
template <typename Bits, typename Chunk>
ATTND_DEVICE uint32_t ReadCell(const ScoreView& view, int64_t offset, int rows, int keys,
                               Bits hidden) {
  constexpr uint32_t kRepeat = ~0u / static_cast<Bits>(~0u);  // Fills a word with one element.
  constexpr int kKeyBytes = sizeof(Bits);
  constexpr int kChunkKeys = sizeof(Chunk) / kKeyBytes, kRowChunks = kCellSize / kChunkKeys;
  constexpr int kInFlight = 8;
  const Bits* const cell = static_cast<const Bits*>(view.data) + offset;
  uint32_t flags = 0;
  for (int first = 0; first < rows * kRowChunks && flags != kBothFlags;
       first += kInFlight * kWarpSize) {
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      // A lane past the cell's edge reads the last chunk before it again.
      const int i = first + n * kWarpSize + Lane();
      const Chunk chunk = __ldg(
          reinterpret_cast<const Chunk*>(cell + Min(i / kRowChunks, rows - 1) * view.row_stride +
                                         Min(i % kRowChunks * kChunkKeys, keys - kChunkKeys)));
      if constexpr (std::is_same_v<Chunk, uint4>) {
        for (const uint32_t word : {chunk.x, chunk.y, chunk.z, chunk.w})
          flags |= FlagsOf<Bits>(word, hidden * kRepeat);
      } else {
        flags |= FlagsOf<Bits>(chunk * kRepeat, hidden * kRepeat);
      }
    }
    flags = __reduce_or_sync(kAllLanes, flags);
  }
  return flags;
}

// A Cell names the scores that one byte of a summary describes.
struct Cell {
  int32_t sequence, head;
  Range rows, keys;
};

// Returns the flags of scores that have to pass two tests, from those of each test.
ATTND_DEVICE uint32_t BothOf(uint32_t a, uint32_t b) {
  return (a & b & Summary::kShows) | ((a | b) & Summary::kMatters);
}

// The whole warp calls this, for cells of the same rows.
ATTND_DEVICE uint32_t FlagsOfRanges(const SummaryJob& job, const Cell& cell) {
  Range of_some = {job.kv_len, 0}, of_all = {0, job.kv_len};
  for (int row = cell.rows.begin + Lane(); row < cell.rows.end; row += kWarpSize) {
    const Range own = job.patterns.RangeOf(cell.sequence, row, job.kv_len);
    if (!own.empty()) of_some = {Min(of_some.begin, own.begin), Max(of_some.end, own.end)};
    of_all = {Max(of_all.begin, own.begin), Min(of_all.end, own.end)};
  }
  of_some = {__reduce_min_sync(kAllLanes, of_some.begin),
             __reduce_max_sync(kAllLanes, of_some.end)};
  of_all = {__reduce_max_sync(kAllLanes, of_all.begin), __reduce_min_sync(kAllLanes, of_all.end)};
  const bool shows = of_some.begin < cell.keys.end && cell.keys.begin < of_some.end;
  const bool matters = cell.keys.begin < of_all.begin || of_all.end < cell.keys.end;
  return (shows ? Summary::kShows : 0) | (matters ? Summary::kMatters : 0);
}

ATTND_DEVICE uint32_t FlagsOfBlocks(const BlockMask& blocks, const Cell& cell) {
  const Range rows = {blocks.RowBlock(cell.rows.begin), blocks.RowBlock(cell.rows.end - 1) + 1};
  const Range keys = {blocks.KeyBlock(cell.keys.begin), blocks.KeyBlock(cell.keys.end - 1) + 1};
  uint32_t flags = 0;
  for (int row = rows.begin; row < rows.end && flags != kBothFlags; ++row) {
    for (int key = keys.begin; key < keys.end; ++key)
      flags |=
          blocks.Shows(cell.sequence, cell.head, row, key) ? Summary::kShows : Summary::kMatters;
  }
  return flags;
}

// The whole warp calls this, for the same cell.
ATTND_DEVICE uint32_t FlagsOfView(const SummaryJob& job, const Cell& cell) {
  const int rows = cell.rows.size(), keys = cell.keys.size();
  const int64_t offset =
      job.view.Offset(cell.sequence, cell.head, cell.rows.begin, cell.keys.begin);
  const auto read = [&]<typename Bits>(Bits hidden) {
    return job.wide ? ReadCell<Bits, uint4>(job.view, offset, rows, keys, hidden)
                    : ReadCell<Bits, Bits>(job.view, offset, rows, keys, hidden);
  };
  // The element that hides a score is false in a mask, and -inf in a bias.
  if (job.view.dtype == DType::kBool) return read(uint8_t{0});
  if (job.view.dtype == DType::kFloat32) return read(uint32_t{0xff800000});
  return read(static_cast<uint16_t>(job.view.dtype == DType::kFloat16 ? 0xfc00 : 0xff80));
}

ATTND_DEVICE uint32_t FlagsOfCell(const SummaryJob& job, const Cell& cell) {
  uint32_t flags = job.patterns.key_ranges != nullptr ? FlagsOfRanges(job, cell) : Summary::kShows;
  const KeyTiles in_band = VisitedTiles(job.band, cell.rows, job.kv_len, kCellSize);
  const int key_cell = cell.keys.begin / kCellSize;
  if (in_band.CountBefore(key_cell + 1) == in_band.CountBefore(key_cell)) return 0;
  if (cell.keys.begin >= job.keys.end || cell.keys.end <= job.keys.begin) return kBothFlags;
  if (job.patterns.block_mask.data != nullptr)
    flags = BothOf(flags, FlagsOfBlocks(job.patterns.block_mask, cell));
  if (!job.reads_view()) return job.view.data != nullptr ? flags | Summary::kMatters : flags;
  // The lanes must agree, even if the caller changes the block mask meanwhile.
  if (!__any_sync(kAllLanes, flags & Summary::kShows)) return flags;
  return BothOf(flags, FlagsOfView(job, cell));
}

// Writes the cells that fall to warp number `warp` of a job.
ATTND_DEVICE void SummarizeCells(const SummaryJob& job, uint32_t warp) {
  const auto take = [&warp](uint32_t count) {
    const uint32_t digit = warp % count;
    warp /= count;
    return static_cast<int32_t>(digit);
  };
  const int key_cell = take(job.row_warps()) * job.warp_cells() + (job.reads_view() ? 0 : Lane());
  uint8_t* const to = job.summary.cells + warp * job.key_cells() + key_cell;
  const int key = Min(key_cell, job.key_cells() - 1) * kCellSize;
  const int row = job.rows.begin + take(job.row_cells()) * kCellSize;
  const int head = take(job.heads);
  const uint32_t flags = FlagsOfCell(job, {.sequence = job.sequences.begin + static_cast<int>(warp),
                                           .head = head,
                                           .rows = {row, Min(row + kCellSize, job.rows.end)},
                                           .keys = {key, Min(key + kCellSize, job.kv_len)}});
  if (Lane() < job.warp_cells() && key_cell < job.key_cells()) *to = flags;
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    Summarize(const __grid_constant__ JobList list) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  const SummaryJob& job = list.jobs[blockIdx.y];
  for (uint32_t warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize; warp < job.warps();
       warp += gridDim.x * kWarps) {
    SummarizeCells(job, warp);
  }
}

}  // namespace

cudaError_t LaunchSummaries(std::span<const SummaryJob> jobs, cudaStream_t stream) {
  while (!jobs.empty()) {
    const size_t count = std::min(jobs.size(), JobList::kCapacity);
    JobList list;
    int64_t most_warps = 0;
    for (size_t i = 0; i < count; ++i) {
      list.jobs[i] = jobs[i];
      most_warps = std::max(most_warps, jobs[i].warps());
    }
    const dim3 grid(std::min<int64_t>(CeilDiv<int64_t>(most_warps, kWarps), kMaxBlocksPerJob),
                    count);
    void* arguments[] = {&list};
    const cudaError_t error =
        cudaLaunchKernel(Summarize, grid, dim3(kWarps * kWarpSize), arguments, 0, stream);
    if (error != cudaSuccess) return error;
    jobs = jobs.subspan(count);
  }
  return cudaSuccess;
}

}  // namespace attnd::gpu
