#include "client/cpp/loan.h"

#include <cstring>
#include <new>
#include <utility>

namespace attnd::client {
namespace {

// Below this, a copy costs less than a slice's bookkeeping and its entry in a system call.
constexpr size_t kLeastLentBytes = 32 << 10;

}  // namespace

Loan::~Loan() {
  const absl::MutexLock lock(&mutex_);
  mutex_.Await(absl::Condition(
      +[](int* lent) { return *lent == 0; }, &lent_));
}

std::vector<grpc::Slice> Loan::Lend(const InputBytes& data, size_t offset, size_t bytes) {
  std::vector<grpc::Slice> slices;
  if (bytes >= kLeastLentBytes && (!may_wait_ || data.run_length() < kLeastLentBytes)) {
    slices.push_back(Gather(data, offset, bytes));
    return slices;
  }
  data.ForEach(offset, bytes, [&](std::span<const std::byte> run) {
    if (run.size() < kLeastLentBytes) {
      slices.emplace_back(run.data(), run.size());
    } else {
      const absl::MutexLock lock(&mutex_);
      ++lent_;
      slices.emplace_back(const_cast<std::byte*>(run.data()), run.size(), &Return, this);
    }
  });
  return slices;
}

grpc::Slice Loan::Gather(const InputBytes& data, size_t offset, size_t bytes) {
  absl::StatusOr<Tensor> buffer =
      buffers_.Allocate({DType::kBool, {static_cast<int64_t>(bytes)}}, "a chunk");
  if (!buffer.ok()) throw std::bad_alloc();
  std::byte* const start = buffer->mutable_data().data();
  data.ForEach(offset, bytes, [to = start](std::span<const std::byte> run) mutable {
    std::memcpy(to, run.data(), run.size());
    to += run.size();
  });
  // gRPC may have it until after the loan has ended.
  return {start, bytes, [](void* kept) { delete static_cast<Tensor*>(kept); },
          new Tensor(*std::move(buffer))};
}

void Loan::Return(void* loan) {
  Loan& self = *static_cast<Loan*>(loan);
  const absl::MutexLock lock(&self.mutex_);
  --self.lent_;
}

}  // namespace attnd::client
