# The target server_tests: all that tests/server builds.
get_directory_property(server_targets DIRECTORY ../server BUILDSYSTEM_TARGETS)
add_custom_target(server_tests)
add_dependencies(server_tests ${server_targets})
if(NOT ATTND_SANITIZER STREQUAL "tsan")
  return()
endif()

# Abseil's mangled names start with the inline namespace that its packager chose.
find_file(ABSL_OPTIONS_HEADER absl/base/options.h REQUIRED)
file(READ ${ABSL_OPTIONS_HEADER} options)
string(REGEX MATCH "#define ABSL_OPTION_INLINE_NAMESPACE_NAME ([a-z0-9_]+)" _ "${options}")
string(LENGTH ${CMAKE_MATCH_1} length)
set(absl_namespace 4absl${length}${CMAKE_MATCH_1})

add_library(attnd_tsan_annotations OBJECT tsan_abseil.cc tsan_grpc.cc)
target_compile_definitions(attnd_tsan_annotations PRIVATE ATTND_ABSL_NAMESPACE="${absl_namespace}")
target_link_libraries(attnd_tsan_annotations PUBLIC absl::synchronization gRPC::grpc++ ${CMAKE_DL_LIBS})

# One --wrap for each WRAP("qualifier", "name", ...) in the source.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS tsan_abseil.cc)
file(READ tsan_abseil.cc source)
string(REGEX MATCHALL "WRAP\\(\"K?\",[ \n]+\"[^\"]+\"" wraps "${source}")
list(TRANSFORM wraps REPLACE "WRAP\\(\"(K?)\",[ \n]+\"(.+)\"" "LINKER:--wrap=_ZN\\1${absl_namespace}\\2")
target_link_options(attnd_tsan_annotations INTERFACE ${wraps})

# ProcessTest runs attnd itself.
foreach(target IN LISTS server_targets ITEMS attnd)
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "EXECUTABLE")
    target_link_libraries(${target} PRIVATE attnd_tsan_annotations)
  endif()
endforeach()

attnd_test(tsan_test SOURCES tsan_test.cc LIBRARIES attnd_tsan_annotations)
add_dependencies(server_tests tsan_test)
