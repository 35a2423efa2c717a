# Tells of each call that ends: in the log if it was slow, and in a span for a collector of traces.
# OpenTelemetry's C++ library is not in Debian 12, so this folder speaks its protocol, OTLP, itself.
find_package(CURL REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)
attnd_folder(attnd_server_traces
  SOURCES call_reporter.cc grpc_collector.cc http_collector.cc span_encoding.cc span_exporter.cc
          trace_context.cc trace_settings.cc
  PUBLIC attnd_server_metrics
  PRIVATE attnd::proto CURL::libcurl nlohmann_json::nlohmann_json ZLIB::ZLIB)
