# attnd::kernels: the problem description and every implementation of it. No gRPC, no protobuf.
add_library(attnd_kernels backward_problem.cc dtype.cc part_checks.cc problem.cc
                          problem_segments.cc segment.cc)
add_library(attnd::kernels ALIAS attnd_kernels)
target_compile_features(attnd_kernels PUBLIC cxx_std_20)
target_include_directories(attnd_kernels PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(attnd_kernels PUBLIC absl::status absl::statusor PRIVATE absl::strings)

add_subdirectory(reference)
add_subdirectory(cpu)
if(ATTND_HAVE_CUDA)
  add_subdirectory(cuda)
endif()
