find_package(rapidcheck REQUIRED)

# Puts cases on a backend and fetches their results. It is optimized, unlike the tests.
add_library(attnd_kernel_harness STATIC backward_runs.cc cpu_backend.cc paging.cc runs.cc
                                        staged_backward.cc staged_case.cc cpu/amx_model.cc)
target_link_libraries(attnd_kernel_harness PUBLIC attnd_test_support PRIVATE absl::strings hwy::hwy)
if(ATTND_HAVE_CUDA)
  target_sources(attnd_kernel_harness PRIVATE cuda_backend.cc)
endif()

attnd_test(kernel_test
  SOURCES accuracy_conformance_test.cc backward_conformance_test.cc backward_test.cc band_test.cc
          bits_conformance_test.cc conformance.cc cpu_test.cc dtype_test.cc fp8_test.cc
          problem_test.cc reference_test.cc runs_test.cc
          dropout_conformance_test.cc load_conformance_test.cc mask_conformance_test.cc
          fp8_request_test.cc sparse_conformance_test.cc wide_conformance_test.cc
          cpu/amx_test.cc cpu/patterns_test.cc
  LIBRARIES attnd_kernel_harness rapidcheck)

if(ATTND_HAVE_CUDA)
  add_subdirectory(cuda)
endif()
