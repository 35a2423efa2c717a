#include "server/metrics/process_usage.h"

#include <unistd.h>

#include <ctime>
#include <fstream>

#include "absl/time/time.h"

namespace attnd {

ProcessUsage ProcessUsage::Measure() {
  timespec cpu = {};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
  int64_t virtual_pages = 0, resident_pages = 0;
  std::ifstream("/proc/self/statm") >> virtual_pages >> resident_pages;
  const int64_t page_bytes = sysconf(_SC_PAGESIZE);
  return {.cpu_seconds = absl::ToDoubleSeconds(absl::DurationFromTimespec(cpu)),
          .resident_bytes = resident_pages * page_bytes,
          .virtual_bytes = virtual_pages * page_bytes};
}

}  // namespace attnd
