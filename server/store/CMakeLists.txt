# Saved contexts, and the hand-over of live caches.
add_subdirectory(objects)
find_package(nlohmann_json REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
attnd_folder(attnd_server_store
  SOURCES bases.cc catalog.cc checksum.cc context_files.cc context_format.cc hand_over.cc listing.cc
          saved_contexts.cc
  PUBLIC attnd_server_cache attnd_server_metrics attnd_server_objects
  PRIVATE absl::cleanup absl::str_format nlohmann_json::nlohmann_json)
target_include_directories(attnd_server_store SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_sources(attnd_server_store PRIVATE checksum_avx2.cc)
  target_compile_definitions(attnd_server_store PRIVATE ATTND_CHECKSUM_WITH_AVX2)
  set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2
                                                          SKIP_UNITY_BUILD_INCLUSION ON)
endif()
