# attnd::kernels: the description of a problem and every implementation of it. No gRPC, no protobuf.
set(parts core reference cpu)
if(ATTND_HAVE_CUDA)
  list(APPEND parts cuda)
endif()
foreach(part IN LISTS parts)
  add_subdirectory(${part})
endforeach()

list(TRANSFORM parts PREPEND attnd_kernels_)
attnd_folder(attnd_kernels INSTALL kernels PUBLIC ${parts})
add_library(attnd::kernels ALIAS attnd_kernels)

add_subdirectory(c)
