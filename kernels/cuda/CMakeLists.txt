set(hopper_sources
  sm90/bfloat16.cu sm90/float16.cu
  sm90/fp8/bfloat16.cu sm90/fp8/float16.cu
  sm90/wide/bfloat16.cu sm90/wide/float16.cu
  backward/sm90/bfloat16.cu backward/sm90/float16.cu)
set(portable_sources
  copy/argument_copy.cu copy/byte_copy.cu copy/quantize.cu copy/row_copy.cu
  sm80/bfloat16.cu sm80/float16.cu sm80/float32.cu
  indexed/bfloat16.cu indexed/float16.cu indexed/float32.cu
  backward/bias.cu backward/rows.cu
  backward/sm80/bfloat16.cu backward/sm80/float16.cu backward/sm80/float32.cu)
attnd_folder(attnd_kernels_cuda INSTALL kernels
  SOURCES cuda_attention.cc cuda_borrowing.cc cuda_status.cc dispatcher.cc kernel_choice.cc
          launcher.cc copy/repack.cc
          plan/forks.cc plan/layout.cc plan/schedule.cc plan/workspace.cc
          backward/layout.cc sm90/tensor_maps.cc merge.cu summarize.cu
          ${hopper_sources} ${portable_sources}
  PUBLIC attnd_kernels_core absl::strings CUDA::cudart_static
  PRIVATE absl::synchronization
  FRIEND_OF attnd_kernels_core)

set_source_files_properties(${hopper_sources} PROPERTIES
  COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
# Machine code also runs on the later GPUs of its family, as sm_80's does on sm_86 and sm_89. For any
# other GPU, the driver compiles the PTX.
if(ATTND_BLACKWELL)
  set(blackwell ,sm_100,sm_120)
endif()
set_source_files_properties(${portable_sources} PROPERTIES
  COMPILE_OPTIONS "-gencode=arch=compute_80,code=[sm_80,sm_90${blackwell},compute_80]")
# On Hopper, these have an instruction that sm_80 lacks.
set_source_files_properties(merge.cu summarize.cu PROPERTIES COMPILE_OPTIONS
  "-gencode=arch=compute_80,code=[sm_80${blackwell},compute_80];-gencode=arch=compute_90,code=sm_90")

target_compile_options(attnd_kernels_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=-warn-spills;-Xfatbin=-compress-all>")
target_compile_definitions(attnd_kernels_cuda PUBLIC ATTND_HAVE_CUDA)
