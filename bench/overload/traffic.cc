#include "bench/overload/traffic.h"

#include <grpcpp/create_channel.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <list>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "attnd/v1/attention.grpc.pb.h"

namespace attnd::bench {
namespace {

constexpr int64_t kHeadDim = 8;
constexpr int64_t kTokenBytes = kHeadDim * sizeof(float);
constexpr int64_t kSmallTokens = 128;
constexpr int64_t kChunkBytes = 1 << 20;
constexpr int kConnections = 4;
constexpr absl::Duration kCallTimeout = absl::Minutes(1);

using Stub = v1::AttentionService::Stub;
using Stream = grpc::ClientReaderWriter<v1::AttendStreamRequest, v1::AttendStreamResponse>;

// One size of request, as the messages of a stream.
struct Size {
  Size(const char* name, int64_t batch, int64_t tokens)
      : name(name), flops(4.0 * kHeadDim * static_cast<double>(batch * tokens * tokens)) {
    std::vector<float> values(batch * tokens * kHeadDim);
    std::mt19937 random(1);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
    const std::string data(reinterpret_cast<char*>(values.data()), values.size() * sizeof(float));

    v1::Tensor tensor;
    tensor.set_dtype(v1::DATA_TYPE_FLOAT32);
    for (const int64_t size : {batch, tokens, int64_t{1}, kHeadDim}) tensor.add_shape(size);
    if (tokens == kSmallTokens) tensor.set_data(data);
    v1::AttendRequest& request = *header.mutable_header();
    *request.mutable_q() = *request.mutable_k() = *request.mutable_v() = tensor;
    if (tensor.has_data()) return;
    for (const auto role : {v1::TENSOR_ROLE_K, v1::TENSOR_ROLE_V, v1::TENSOR_ROLE_Q}) {
      for (int64_t offset = 0; offset < std::ssize(data); offset += kChunkBytes) {
        v1::TensorChunk& chunk = *chunks.emplace_back().mutable_chunk();
        chunk.set_role(role);
        chunk.set_offset(offset);
        chunk.set_data(data.substr(offset, kChunkBytes));
      }
    }
  }

  const char* name;
  double flops;
  v1::AttendStreamRequest header;
  std::vector<v1::AttendStreamRequest> chunks;  // None where the header holds the data.
};

grpc::Status Converse(Stream& stream, const Size& size) {
  v1::AttendStreamResponse reply;
  if (stream.Write(size.header) && stream.Read(&reply)) {
    for (const auto& chunk : size.chunks) stream.Write(chunk);
    stream.WritesDone();
  }
  while (stream.Read(&reply)) {
  }
  return stream.Finish();
}

}  // namespace

// Makes calls and counts them. Thread-safe.
class Traffic::Caller {
 public:
  Caller(const std::string& address, int64_t tokens)
      : small("small", 1, kSmallTokens), medium("medium", 1, tokens), large("large", 4, tokens) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    for (auto& stub : stubs_) {
      const auto channel =
          grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
      // gRPC 1.51 now and then gives up its first attempt over a stale errno. That must not count
      // as the server's failure.
      channel->WaitForConnected(absl::ToChronoTime(absl::Now() + kCallTimeout));
      stub = v1::AttentionService::NewStub(channel);
    }
  }

  Stub& NextStub() { return *stubs_[turn_++ % stubs_.size()]; }

  void Call(const Size& size) {
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + kCallTimeout));
    v1::AttendResponse response;
    const grpc::Status status = size.chunks.empty()
                                    ? NextStub().Attend(&context, size.header.header(), &response)
                                    : Converse(*NextStub().AttendStream(&context), size);
    Count(size.name, size.flops, status, context);
  }

  void Count(const char* name, double flops, const grpc::Status& status,
             const grpc::ClientContext& context) {
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    const absl::MutexLock lock(&mutex_);
    ++tally_.calls[name][absl::StatusCodeToString(code)];
    if (status.ok()) {
      tally_.flops += flops;
    } else if (code != absl::StatusCode::kResourceExhausted ||
               !context.GetServerTrailingMetadata().contains("grpc-retry-pushback-ms")) {
      if (tally_.unexpected++ == 0) tally_.first_unexpected = status.error_message();
    }
  }

  Tally TakeTally(absl::Duration time) {
    const absl::MutexLock lock(&mutex_);
    tally_.time = time;
    return std::exchange(tally_, {});
  }

  const Size small, medium, large;
  const std::array<const Size*, 9> mix = {&medium, &small,  &medium, &small, &large,
                                          &small,  &medium, &small,  &medium};

 private:
  std::array<std::unique_ptr<Stub>, kConnections> stubs_;
  std::atomic<size_t> turn_ = 0;
  absl::Mutex mutex_;
  Tally tally_ ABSL_GUARDED_BY(mutex_);
};

int64_t Traffic::SequenceBytes(int64_t tokens) {
  return tokens * (4 * kTokenBytes + int64_t{sizeof(float)});
}

Traffic::Traffic(const std::string& address, int64_t tokens)
    : caller_(std::make_unique<Caller>(address, tokens)) {}

Traffic::~Traffic() = default;

double Traffic::mean_flops() const {
  double flops = 0;
  for (const Size* size : caller_->mix) flops += size->flops;
  return flops / static_cast<double>(caller_->mix.size());
}

Tally Traffic::RunClosedLoop(int clients, absl::Duration time) {
  const absl::Time start = absl::Now();
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads(clients);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      while (absl::Now() < start + time) caller_->Call(*caller_->mix[next++ % caller_->mix.size()]);
    });
  }
  threads.clear();
  return caller_->TakeTally(absl::Now() - start);
}

Tally Traffic::RunOpenLoop(double calls_per_second, absl::Duration time, int idle_streams) {
  struct Idle {
    grpc::ClientContext context;
    std::unique_ptr<Stream> stream;
  };
  std::vector<Idle> idle(idle_streams);
  for (auto& [context, stream] : idle) {
    context.set_deadline(absl::ToChronoTime(absl::Now() + time + 2 * kCallTimeout));
    stream = caller_->NextStub().AttendStream(&context);
  }

  std::mt19937 random(1);
  std::exponential_distribution<double> gap(calls_per_second);
  std::list<std::future<void>> calls;
  const absl::Time start = absl::Now();
  for (absl::Time at = start; at < start + time; at += absl::Seconds(gap(random))) {
    absl::SleepFor(at - absl::Now());
    const Size* const size = caller_->mix[random() % caller_->mix.size()];
    calls.push_back(std::async(std::launch::async, [this, size] { caller_->Call(*size); }));
    calls.remove_if([](const std::future<void>& call) {
      return call.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
  }
  calls.clear();  // Waits for them.
  const absl::Duration elapsed = absl::Now() - start;

  for (auto& [context, stream] : idle) {
    caller_->Count("idle", 0, Converse(*stream, caller_->small), context);
  }
  return caller_->TakeTally(elapsed);
}

}  // namespace attnd::bench
