#include <algorithm>
#include <vector>

#include "attnd/kernels/fp8.h"
#include "kernels/cuda/copy/row_copy.h"
#include "kernels/cuda/sm80/fp8_copy.cuh"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu {
namespace {

constexpr int kBlockThreads = 256;
constexpr int kChunkCodes = 8;  // This many codes widen to 16 bytes.
constexpr int kMaxBlocksPerCopy = 2048;

struct CopyList {
  // This many copies fit the 4 KiB of a kernel's arguments.
  static constexpr size_t kCapacity = 4096 / sizeof(RowCopy);
  RowCopy copies[kCapacity];
};

ATTND_HOST_DEVICE int64_t CountRows(const RowCopy& copy) {
  return int64_t{copy.sequences.size()} * copy.tokens.size() * copy.heads;
}

// A Row says where one row of a copy comes from and goes to, in elements.
struct Row {
  ATTND_DEVICE Row(const RowCopy& copy, uint64_t n) {
    const uint64_t all_tokens = n / copy.heads, sequences = all_tokens / copy.tokens.size();
    const auto head = static_cast<int32_t>(n - all_tokens * copy.heads);
    const auto token =
        static_cast<int32_t>(copy.tokens.begin + all_tokens - sequences * copy.tokens.size());
    const auto sequence = static_cast<int32_t>(copy.sequences.begin + sequences);
    from = copy.from_pages.Offset(copy.from, sequence, token, head);
    to = copy.to.Offset(sequence, token, head);
    if (const auto* scales = static_cast<const float*>(copy.scales.data); scales && from >= 0) {
      scale =
          scales[copy.from_pages.Offset(copy.scales, sequence, token, head / copy.heads_per_scale)];
    }
  }

  int64_t from;  // This is negative if the row is absent.
  int64_t to;
  float scale = 0;
};

// The threads of one line of the block call visit(row) together.
template <typename Visit>
ATTND_DEVICE void ForEachRow(const RowCopy& copy, Visit visit) {
  for (int64_t n = blockIdx.x * blockDim.y + threadIdx.y; n < CountRows(copy);
       n += gridDim.x * blockDim.y) {
    visit(Row(copy, n));
  }
}

ATTND_DEVICE void WidenElements(const RowCopy& copy, const Row& row) {
  const auto* const codes = static_cast<const uint8_t*>(copy.from.data) + row.from;
  for (int i = threadIdx.x; i < copy.padded_dim; i += blockDim.x) {
    const float value = row.from >= 0 && i < copy.dim ? Fp8ToFloat(codes[i]) * row.scale : 0;
    if (copy.dtype == DType::kFloat32) {
      static_cast<float*>(copy.to.data)[row.to + i] = value;
    } else {
      static_cast<uint16_t*>(copy.to.data)[row.to + i] =
          copy.dtype == DType::kFloat16 ? Pack<__half>(value, 0) : Pack<__nv_bfloat16>(value, 0);
    }
  }
}

template <typename Word>
ATTND_DEVICE void CopyWords(const RowCopy& copy, const Row& row) {
  const int words = SizeOf(copy.dtype) / sizeof(Word);
  const Word* const from = static_cast<const Word*>(copy.from.data) + row.from * words;
  Word* const to = static_cast<Word*>(copy.to.data) + row.to * words;
  for (int i = threadIdx.x; i < copy.padded_dim * words; i += blockDim.x) {
    to[i] = row.from >= 0 && i < copy.dim * words ? from[i] : 0;
  }
}

__global__ void CopyRows(const __grid_constant__ CopyList list) {
  const RowCopy& copy = list.copies[blockIdx.y];
  ForEachRow(copy, [&](const Row& row) {
    if (copy.scales.data != nullptr) {
      WidenElements(copy, row);
    } else if (copy.dtype == DType::kFloat8E4M3) {
      CopyWords<uint8_t>(copy, row);
    } else {
      CopyWords<uint16_t>(copy, row);
    }
  });
}

template <typename T>
ATTND_DEVICE void AddElements(const RowCopy& copy, const Row& row) {
  const T* const from = static_cast<const T*>(copy.from.data) + row.from;
  T* const to = static_cast<T*>(copy.to.data) + row.to;
  for (int i = threadIdx.x; i < copy.dim; i += blockDim.x)
    to[i] = static_cast<T>(static_cast<float>(to[i]) + static_cast<float>(from[i]));
}

__global__ void AddRows(const __grid_constant__ CopyList list) {
  const RowCopy& copy = list.copies[blockIdx.y];
  ForEachRow(copy, [&](const Row& row) {
    if (copy.dtype == DType::kFloat32) AddElements<float>(copy, row);
    if (copy.dtype == DType::kFloat16) AddElements<__half>(copy, row);
    if (copy.dtype == DType::kBFloat16) AddElements<__nv_bfloat16>(copy, row);
  });
}

// Returns whether the copy widens to bfloat16, and all its rows are whole, aligned chunks.
bool WidensChunks(const RowCopy& copy) {
  const auto aligned = [](const auto& view, int size) {
    return (view.batch_stride | view.token_stride | view.head_stride) % kChunkCodes == 0 &&
           reinterpret_cast<uintptr_t>(view.data) % (kChunkCodes * size) == 0;
  };
  return copy.scales.data != nullptr && copy.dtype == DType::kBFloat16 &&
         copy.dim == copy.padded_dim && copy.dim % kChunkCodes == 0 && aligned(copy.from, 1) &&
         aligned(copy.to, 2);
}

// This gives the bits of CopyRows() at the speed of memory, where WidensChunks() holds.
__global__ void WidenChunks(const __grid_constant__ CopyList list) {
  constexpr int kInFlight = 4;
  const RowCopy& copy = list.copies[blockIdx.y];
  const int chunks = copy.dim / kChunkCodes;
  ForEachRow(copy, [&](const Row& row) {
    const auto* const from = static_cast<const uint2*>(copy.from.data) + row.from / kChunkCodes;
    auto* const to = static_cast<uint4*>(copy.to.data) + row.to / kChunkCodes;
    const auto widen = [&](uint32_t codes, bool upper) {
      return sm80::WidenPair<__nv_bfloat16>(codes, upper, row.scale);
    };
    for (int first = threadIdx.x; first < chunks; first += kInFlight * blockDim.x) {
      uint2 codes[kInFlight] = {};
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int i = first + n * blockDim.x;
        if (i < chunks && row.from >= 0) codes[n] = __ldcs(from + i);
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const auto [low, high] = codes[n];
        if (const int i = first + n * blockDim.x; i < chunks)
          to[i] = {widen(low, false), widen(low, true), widen(high, false), widen(high, true)};
      }
    }
  });
}

cudaError_t Launch(void (*kernel)(CopyList), int row_threads, std::span<const RowCopy> copies,
                   cudaStream_t stream) {
  const dim3 block(row_threads, kBlockThreads / row_threads);
  while (!copies.empty()) {
    const size_t count = std::min(copies.size(), CopyList::kCapacity);
    CopyList list;
    int64_t most_rows = 0;
    for (size_t i = 0; i < count; ++i) {
      list.copies[i] = copies[i];
      most_rows = std::max(most_rows, CountRows(copies[i]));
    }
    const dim3 grid(std::min<int64_t>(CeilDiv<int64_t>(most_rows, block.y), kMaxBlocksPerCopy),
                    count);
    void* arguments[] = {&list};
    const cudaError_t error = cudaLaunchKernel(kernel, grid, block, arguments, 0, stream);
    if (error != cudaSuccess) return error;
    copies = copies.subspan(count);
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t LaunchRowCopies(std::span<const RowCopy> copies, cudaStream_t stream) {
  std::vector<RowCopy> by_chunks, adding, others;
  for (const RowCopy& copy : copies)
    (copy.adds ? adding : WidensChunks(copy) ? by_chunks : others).push_back(copy);
  cudaError_t error = Launch(WidenChunks, /*row_threads=*/4, by_chunks, stream);
  if (error == cudaSuccess) error = Launch(CopyRows, /*row_threads=*/16, others, stream);
  return error != cudaSuccess ? error : Launch(AddRows, /*row_threads=*/32, adding, stream);
}

}  // namespace attnd::gpu
