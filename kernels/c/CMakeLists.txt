# libattnd_kernels.so: the C interface to the kernels. It has no version in its name, since a wheel
# holds no links and the interface only grows.
attnd_folder(attnd_kernels_c SHARED
  SOURCES description.cc device.cc exports.cc options.cc plan.cc
  PRIVATE attnd::kernels absl::strings
  FRIEND_OF attnd_kernels_core)
set_target_properties(attnd_kernels_c PROPERTIES
  OUTPUT_NAME attnd_kernels CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  INSTALL_RPATH_USE_LINK_PATH ON)
# It is loaded into PyTorch's process, whose own CUDA runtime must not be mixed up with this one.
target_link_options(attnd_kernels_c PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS attnd_kernels_c LIBRARY DESTINATION lib)
install(DIRECTORY include/ TYPE INCLUDE)
