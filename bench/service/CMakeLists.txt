add_executable(service_bench
  attnd_callers.cc blocking_callers.cc closed_loop.cc echo_server.cc gpu_memory.cc main.cc
  raw_callers.cc ${PROJECT_SOURCE_DIR}/server/memory/heap.cc)
target_link_libraries(service_bench
  PRIVATE attnd::client attnd::proto absl::flags absl::flags_parse absl::str_format absl::strings
          absl::synchronization)
# The time is spent inside gRPC, so optimizing this program further would only slow the build.
target_compile_options(service_bench PRIVATE -O1)
