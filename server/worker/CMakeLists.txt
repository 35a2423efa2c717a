# The devices, and the threads that launch work on them. No other folder sees CUDA.
set(cuda_sources cuda_backend_absent.cc)
if(ATTND_HAVE_CUDA)
  set(cuda_sources cuda_backend.cc cuda_copies.cc cuda_ipc.cc gpu_utilization.cc)
endif()
attnd_folder(attnd_server_worker
  SOURCES cpu_backend.cc open_backends.cc worker.cc ${cuda_sources}
  PUBLIC attnd_server_base attnd_server_memory
  PRIVATE absl::cleanup attnd::kernels ${CMAKE_DL_LIBS})
