# Small parts that know nothing of attention: addresses, descriptors, clocks, the log, refusals,
# a queue of tasks and parallel loops.
find_package(spdlog CONFIG REQUIRED)
attnd_folder(attnd_server_base
  SOURCES address.cc descriptor_reserve.cc log.cc refusal.cc task_queue.cc
  PUBLIC absl::status absl::statusor absl::strings absl::synchronization absl::time Threads::Threads
  PRIVATE absl::cord spdlog::spdlog)
