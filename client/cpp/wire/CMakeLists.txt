# Turns the caller's tensors and options into messages, and messages into results.
attnd_folder(attnd_client_wire INSTALL client
  SOURCES borrowed_slices.cc buffer_pool.cc error_details.cc messages.cc options.cc request.cc
          roles.cc tensor.cc trace.cc
  PUBLIC attnd_kernels_core attnd::proto absl::cord absl::strings absl::synchronization absl::time)
# Every room works with the types of the public headers.
target_include_directories(attnd_client_wire
                           PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/client/cpp/include>)
