# Cases and checks that the kernel tests and the end-to-end tests share. Unlike the tests it is
# optimized, so loops over whole tensors belong here.
add_library(attnd_test_support STATIC backward_case.cc case.cc draw.cc hard_cases.cc patterns.cc)
target_link_libraries(attnd_test_support PUBLIC attnd::kernels PRIVATE absl::str_format absl::strings)

# These only build small structures, which takes long to optimize and no time to run.
set_source_files_properties(draw.cc hard_cases.cc PROPERTIES COMPILE_OPTIONS -O0)
