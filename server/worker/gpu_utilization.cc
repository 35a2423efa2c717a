#include "server/worker/gpu_utilization.h"

#include <dlfcn.h>

#include <string>

#include "absl/strings/escaping.h"

namespace attnd {
namespace {

// The part of NVML that is used. The library comes with the driver, so it can't be linked. Each
// function returns 0 if it succeeds.
struct Nvml {
  struct Percentages {
    unsigned gpu = 0, memory = 0;
  };

  int (*find)(const char* uuid, void** gpu) = nullptr;
  int (*measure)(void* gpu, Percentages* busy) = nullptr;
};

std::optional<Nvml> StartNvml() {
  void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  if (library == nullptr) return std::nullopt;
  const auto load = [&]<typename Function>(const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  Nvml nvml;
  int (*start)() = nullptr;
  const bool loaded = load("nvmlInit_v2", start) && load("nvmlDeviceGetHandleByUUID", nvml.find) &&
                      load("nvmlDeviceGetUtilizationRates", nvml.measure);
  return loaded && start() == 0 ? std::optional(nvml) : std::nullopt;
}

}  // namespace

std::optional<double> GpuUtilization(std::string_view uuid) {
  static const std::optional<Nvml> kNvml = StartNvml();
  std::string name = absl::BytesToHexString(std::string(uuid));
  for (const size_t dash : {20, 16, 12, 8}) name.insert(dash, "-");
  void* gpu = nullptr;
  Nvml::Percentages busy;
  if (!kNvml || kNvml->find(("GPU-" + name).c_str(), &gpu) != 0) return std::nullopt;
  return kNvml->measure(gpu, &busy) == 0 ? std::optional(busy.gpu / 100.0) : std::nullopt;
}

}  // namespace attnd
