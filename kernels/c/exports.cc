// The functions of kernels.h. They check pointers, and turn statuses and exceptions into codes.
#include <exception>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/c/plan.h"

struct attnd_device {  // NOLINT(readability-identifier-naming)
  std::unique_ptr<attnd::c::Device> device;
};

struct attnd_plan {  // NOLINT(readability-identifier-naming)
  attnd::c::Plan plan;
};

namespace {

constexpr int64_t kMostArguments = 1024;

std::string& LastError() {
  thread_local std::string message;
  return message;
}

// Runs `work` unless one of the pointers that it needs is null.
template <typename Work>
int CodeOf(const char* function, std::initializer_list<const void*> needed, Work work) noexcept {
  absl::Status status;
  for (const void* pointer : needed) {
    if (pointer == nullptr)
      status = absl::InvalidArgumentError(absl::StrCat(function, ": got a null pointer"));
  }
  try {
    if (status.ok()) status = work();
  } catch (const std::exception& error) {  // The host has run out of memory or of threads.
    status = absl::ResourceExhaustedError(absl::StrCat(function, ": ", error.what()));
  }
  if (!status.ok()) LastError() = std::string(status.message());
  return static_cast<int>(status.code());
}

}  // namespace

const char* attnd_error(void) { return LastError().c_str(); }

int attnd_open(const char* kind, int64_t number, attnd_device** device) {
  return CodeOf(__func__, {kind, device}, [&]() -> absl::Status {
    ATTND_ASSIGN_OR_RETURN(auto opened, attnd::c::Device::Open(kind, number));
    *device = new attnd_device{std::move(opened)};
    return absl::OkStatus();
  });
}

void attnd_close(attnd_device* device) { delete device; }

int attnd_plan_create(attnd_device* device, const attnd_tensor* tensors, int64_t tensor_count,
                      const attnd_option* options, int64_t option_count, attnd_plan** plan) {
  return CodeOf(__func__, {device, tensors, plan}, [&]() -> absl::Status {
    ATTND_RETURN_IF_ERROR(attnd::CheckRange("tensor_count", tensor_count, 0, kMostArguments));
    ATTND_RETURN_IF_ERROR(attnd::CheckRange("option_count", option_count, 0,
                                            options != nullptr ? kMostArguments : 0));
    ATTND_ASSIGN_OR_RETURN(
        auto call, attnd::c::Description::Create({tensors, static_cast<size_t>(tensor_count)},
                                                 {options, static_cast<size_t>(option_count)}));
    ATTND_ASSIGN_OR_RETURN(auto made, attnd::c::Plan::Create(*device->device, std::move(call)));
    *plan = new attnd_plan{std::move(made)};
    return absl::OkStatus();
  });
}

void attnd_plan_destroy(attnd_plan* plan) { delete plan; }

int attnd_scratch_bytes(const attnd_plan* plan, void* const* data, int64_t* bytes) {
  return CodeOf(__func__, {plan, bytes}, [&]() -> absl::Status {
    ATTND_ASSIGN_OR_RETURN(*bytes, plan->plan.ScratchBytes(data));
    return absl::OkStatus();
  });
}

int attnd_run(const attnd_plan* plan, void* const* data, void* scratch, int64_t scratch_bytes,
              void* stream, uint64_t seed) {
  return CodeOf(__func__, {plan, data},
                [&] { return plan->plan.Run(data, scratch, scratch_bytes, stream, seed); });
}

int attnd_check_indices(const attnd_plan* plan, const int32_t* refused_indices) {
  return CodeOf(__func__, {plan, refused_indices},
                [&] { return plan->plan.CheckIndices(refused_indices); });
}

int attnd_run_reference(const attnd_plan* plan, void* const* data, uint64_t seed) {
  return CodeOf(__func__, {plan, data}, [&] { return plan->plan.RunReference(data, seed); });
}
