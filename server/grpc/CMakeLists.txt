# The gRPC port: its calls, its completion queue and the pacer.
attnd_folder(attnd_server_grpc
  SOURCES attend_calls.cc call.cc call_registry.cc control_calls.cc exchange_call.cc health_call.cc
          rpc_server.cc stream_call.cc
  PUBLIC attnd_server_security attnd_server_session attnd_server_traces
  PRIVATE gRPC::grpc++_reflection)
