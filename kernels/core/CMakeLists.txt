# Problems, dtypes and segments, which is all that a client needs. Its private headers serve the
# other folders of kernels/.
attnd_folder(attnd_kernels_core INSTALL kernels
  SOURCES available_cpus.cc backward_problem.cc cgroup.cc dtype.cc fp8.cc part_checks.cc
          problem.cc problem_segments.cc segment.cc spinner.cc thread_pool.cc
  PUBLIC absl::status absl::statusor
  PRIVATE absl::strings absl::synchronization Threads::Threads)
target_compile_features(attnd_kernels_core PUBLIC cxx_std_20)
