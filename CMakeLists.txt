cmake_minimum_required(VERSION 3.25)
project(attnd VERSION 0.2.0 DESCRIPTION "Exact attention over gRPC" LANGUAGES C CXX)

set(ATTND_CUDA AUTO CACHE STRING "Build the GPU kernels: AUTO (when nvcc is found), ON or OFF")
option(ATTND_BLACKWELL "Add machine code for sm_100 and sm_120, so that they compile nothing at start-up" OFF)
option(ATTND_SERVICE "Build the server and the clients, which need gRPC" ON)
option(ATTND_TESTS "Build the tests and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(ATTND_WERROR "Treat compiler warnings as errors" OFF)

# The packages take this component. What only a C++ build needs is in "development".
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
include(cmake/Folder.cmake)
include(cmake/Cuda.cmake)
include(cmake/Sanitizers.cmake)

find_package(Threads REQUIRED)
find_package(absl REQUIRED)
add_subdirectory(kernels)

if(ATTND_SERVICE)
  # Current protobuf ships a package configuration. Debian's has only CMake's own module.
  find_package(Protobuf CONFIG QUIET)
  if(NOT Protobuf_FOUND)
    find_package(Protobuf MODULE REQUIRED)
  endif()
  find_package(gRPC CONFIG REQUIRED)
  add_subdirectory(proto)
  add_subdirectory(server)
  add_subdirectory(client)
endif()
include(cmake/Install.cmake)

if(ATTND_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
