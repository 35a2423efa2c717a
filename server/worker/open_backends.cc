#include "server/worker/open_backends.h"

#include <glob.h>

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "attnd/kernels/available_cpus.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/log.h"
#include "server/worker/cpu_backend.h"
#include "server/worker/cuda_backend.h"

namespace attnd {
namespace {

using Backends = std::vector<std::unique_ptr<Backend>>;

absl::StatusOr<Backends> OpenCpus(int count, BackendOptions options) {
  if (!options.cpu_threads) options.cpu_threads = std::max(1, AvailableCpus() / count);
  Backends backends(count);
  for (auto& backend : backends) {
    ATTND_ASSIGN_OR_RETURN(backend, CreateCpuBackend(options));
  }
  return backends;
}

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(int index, const BackendOptions& options) {
  auto backend = CreateCudaBackend(index, options);
  if (backend.ok()) return backend;
  return absl::Status(backend.status().code(),
                      absl::StrCat("cannot use cuda:", index, ": ", backend.status().message()));
}

absl::StatusOr<Backends> OpenUsableGpus(const BackendOptions& options) {
  ATTND_ASSIGN_OR_RETURN(const int count, CudaDeviceCount());
  Backends backends;
  absl::Status failure;
  for (int index = 0; index < count; ++index) {
    auto backend = OpenGpu(index, options);
    if (backend.ok()) {
      backends.push_back(*std::move(backend));
      continue;
    }
    if (count > 1) Log(LogLevel::kWarning, std::string(backend.status().message()));
    if (!absl::IsResourceExhausted(failure)) failure = backend.status();
  }
  if (backends.empty()) return failure;
  return backends;
}

// Without a working driver library, the only sign of a GPU is its file: nvidia0, nvidia1 and so on.
// A container has the files of only the GPUs that it was granted.
int CountGpus(const BackendOptions& options) {
  if (const absl::StatusOr<int> count = CudaDeviceCount(); count.ok()) return *count;
  glob_t files = {};
  glob((options.device_folder + "/nvidia[0-9]*").c_str(), GLOB_NOSORT, nullptr, &files);
  const auto count = static_cast<int>(files.gl_pathc);
  globfree(&files);
  return count;
}

// Returns how often a list names the CPU, or 0 if it names anything else.
int CpusIn(const std::string& devices) {
  const std::vector<absl::string_view> names = absl::StrSplit(devices, ',');
  const auto count = static_cast<int>(names.size());
  return std::ranges::count(names, "cpu") == count ? count : 0;
}

// Returns the GPUs of a list, or none if it names anything else.
std::vector<int> GpusIn(const std::string& devices) {
  std::vector<int> indices;
  for (absl::string_view name : absl::StrSplit(devices, ',')) {
    const bool is_gpu = absl::ConsumePrefix(&name, "cuda:") || !indices.empty();
    if (!is_gpu || !absl::SimpleAtoi(name, &indices.emplace_back()) || indices.back() < 0)
      return {};
  }
  return indices;
}

}  // namespace

bool NamesDevices(const std::string& text) {
  return text == "auto" || text == "cuda" || CpusIn(text) > 0 || !GpusIn(text).empty();
}

absl::StatusOr<Backends> OpenBackends(const std::string& devices, BackendOptions options,
                                      int* unusable_gpus) {
  if (devices == "auto" || devices == "cuda") {
    absl::StatusOr<Backends> gpus = OpenUsableGpus(options);
    const int unusable = CountGpus(options) - static_cast<int>(gpus.ok() ? gpus->size() : 0);
    if (unusable_gpus != nullptr) *unusable_gpus = unusable;
    // A GPU that is short of memory is a mistake to report, not a reason to run far slower.
    if (gpus.ok() || absl::IsResourceExhausted(gpus.status())) return gpus;
    const std::string reason = absl::StrCat("no usable GPU: ", gpus.status().message());
    if (devices == "cuda") return absl::UnavailableError(reason);
    if (unusable == 0) {
      Log(LogLevel::kInfo, absl::StrCat("using the CPU, since there is ", reason));
    } else {
      Log(LogLevel::kWarning,
          absl::StrCat("THIS MACHINE HAS A GPU, BUT ATTND IS USING THE CPU, which is far slower: ",
                       gpus.status().message(),
                       ". Give --device cuda to make this an error, or --device cpu to accept it"));
    }
    return OpenCpus(1, options);
  }

  if (const int cpus = CpusIn(devices); cpus > 0) return OpenCpus(cpus, options);
  const std::vector<int> indices = GpusIn(devices);
  if (indices.empty()) {
    return absl::InvalidArgumentError(absl::StrCat("--device: got \"", absl::CHexEscape(devices),
                                                   "\", expected ", kDeviceSyntax));
  }
  Backends backends;
  for (const int index : indices) {
    ATTND_ASSIGN_OR_RETURN(backends.emplace_back(), OpenGpu(index, options));
  }
  return backends;
}

}  // namespace attnd
