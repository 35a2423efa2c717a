# attnd::proto: the generated messages and gRPC stubs, and a way to send them without copies.
set(generated "")

# Compiles ROOT/NAME.proto, and with SERVICE its stubs too.
function(attnd_generate root name)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(outputs ${stem}.pb.cc ${stem}.pb.h)
  set(grpc_flags "")
  if("SERVICE" IN_LIST ARGN)
    list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    set(grpc_flags --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
                   --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${root} --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${grpc_flags}
            ${root}/${name}.proto
    DEPENDS ${root}/${name}.proto
    COMMENT "Generating ${name}.proto")
  set(generated ${generated} ${outputs} PARENT_SCOPE)
endfunction()

foreach(name tensor options stats cache saved region backward error)
  attnd_generate(${CMAKE_CURRENT_SOURCE_DIR} attnd/v1/${name})
endforeach()
attnd_generate(${CMAKE_CURRENT_SOURCE_DIR} attnd/v1/attention SERVICE)
attnd_generate(${PROJECT_SOURCE_DIR}/server grpc/health/v1/health SERVICE)
attnd_generate(${PROJECT_SOURCE_DIR}/server traces/otlp)

attnd_folder(attnd_proto INSTALL client
  SOURCES ${generated} cpp/payloads.cc
  PUBLIC protobuf::libprotobuf gRPC::grpc++ absl::statusor absl::strings)
add_library(attnd::proto ALIAS attnd_proto)
target_include_directories(attnd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
set_source_files_properties(${generated} PROPERTIES COMPILE_OPTIONS -w)
set_target_properties(attnd_proto PROPERTIES UNITY_BUILD OFF)  # protoc reuses its private names.
