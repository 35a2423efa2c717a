find_package(nlohmann_json REQUIRED)

attnd_test(
  e2e_test
  SOURCES accuracy_test.cc attnctl_lab_test.cc attnctl_load_test.cc attnctl_test.cc
          backward_test.cc batching_test.cc cuda_ipc_test.cc gpu.cc operations_test.cc
          replicas_test.cc requests.cc saved_test.cc scale_test.cc security_test.cc server.cc wire_test.cc
          cache_accuracy_test.cc cache_cases.cc cache_client_test.cc cache_owner_test.cc
          cache_batch_test.cc sparse_test.cc traces_test.cc
          cache_pages_test.cc relay.cc sharded_cache_test.cc time_limits_test.cc transport_test.cc
  LIBRARIES attnd::client attnd::proto attnd_bench_process attnd_cli_tensor_io
            attnd_test_certificates attnd_test_support
            absl::cleanup absl::str_format absl::synchronization nlohmann_json::nlohmann_json)
target_compile_definitions(e2e_test PRIVATE ATTND_VERSION="${PROJECT_VERSION}")
add_dependencies(e2e_test attnd attnctl)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_SOURCE_DIR}/Serial.cmake)

if(NOT ATTND_SANITIZER)  # The outside project would need the sanitizer's flags.
  get_filename_component(cuda_root "${CUDAToolkit_BIN_DIR}" DIRECTORY)
  add_test(
    NAME Install.AnOutsideProjectUsesTheClientAndTheKernels
    COMMAND
      ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${CMAKE_COMMAND} ${PROJECT_SOURCE_DIR}
      ${PROJECT_BINARY_DIR} -G${CMAKE_GENERATOR} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
      -DCMAKE_CXX_FLAGS=-DNDEBUG "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}"
      -DCUDAToolkit_ROOT=${cuda_root})
  set_tests_properties(Install.AnOutsideProjectUsesTheClientAndTheKernels PROPERTIES TIMEOUT 300)
endif()
