attnd_folder(attnd_kernels_reference INSTALL kernels
  SOURCES backward_reference.cc differentiator.cc materializer.cc reference.cc
  PUBLIC attnd_kernels_core
  PRIVATE absl::str_format absl::strings absl::synchronization
  FRIEND_OF attnd_kernels_core)

# Honours `#pragma omp simd`, and needs no OpenMP library.
set_source_files_properties(backward_reference.cc differentiator.cc materializer.cc
                            PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd")
