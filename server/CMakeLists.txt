# The server. A folder may use only folders that come before it in this list.
add_compile_definitions(ATTND_VERSION="${PROJECT_VERSION}")
foreach(folder base memory admission metrics traces worker scheduler job cache store wire regions session security grpc)
  add_subdirectory(${folder})
endforeach()

find_package(CLI11 CONFIG REQUIRED)
attnd_folder(attnd_server SOURCES flags.cc server.cc PUBLIC attnd_server_grpc PRIVATE CLI11::CLI11)
# The flags are parsed once, and CLI11 is slow to optimize. But -O0 would slow every request: the
# linker may give this file's copy of a template, such as std::string, to the whole server.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O1)

add_executable(attnd main.cc)
target_link_libraries(attnd PRIVATE attnd_server)
