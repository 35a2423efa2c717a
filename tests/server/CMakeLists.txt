# The subfolders mirror those of server/. They make one program, since each program would compile the
# headers of gRPC and GoogleTest again.
attnd_test(server_test
  SOURCES backward_test.cc flags_test.cc health_test.cc process_test.cc refusal_test.cc server_test.cc
          admission/sharing_test.cc base/log_test.cc cache/cache_model_test.cc
          cache/cache_server_test.cc cache/cache_test.cc grpc/limits_test.cc grpc/pacer_test.cc
          cache/pool_test.cc cache/slabs_test.cc cache/tiers_test.cc store/context_format_test.cc
          job/job_test.cc memory/memory_test.cc regions/gpu_region_test.cc regions/region_test.cc
          scheduler/batcher_test.cc scheduler/overload_test.cc
          session/cache_batch_test.cc session/lanes_test.cc base/spinner_test.cc
          grpc/queue_waiter_test.cc metrics/recent_calls_test.cc traces/traces_test.cc
          session/stream_session_test.cc support/fakes.cc
          wire/payloads_test.cc wire/wire_test.cc worker/backend_test.cc
  LIBRARIES attnd_bench_process attnd_server attnd_test_certificates attnd_test_support)
add_dependencies(server_test attnd)
attnd_test(security_test
  SOURCES security/security_test.cc
  LIBRARIES attnd_server_security attnd::client attnd::proto attnd_test_certificates)
# This one is a program of its own, since it watches the store's system calls.
attnd_test(file_store_test SOURCES store/file_store_test.cc LIBRARIES attnd_server_objects)
target_link_options(file_store_test PRIVATE
  LINKER:--wrap=pwrite,--wrap=fsync,--wrap=rename,--wrap=unlink)
