# Prometheus metrics, the status page, and the HTTP port that serves them.

# prometheus-cpp is found by file, since its package configuration also demands curl.
find_path(PROMETHEUS_INCLUDE_DIR prometheus/registry.h REQUIRED)
find_library(PROMETHEUS_LIBRARY prometheus-cpp-core REQUIRED)
find_path(MICROHTTPD_INCLUDE_DIR microhttpd.h REQUIRED)
find_library(MICROHTTPD_LIBRARY microhttpd REQUIRED)

attnd_folder(attnd_server_metrics
  SOURCES admin_server.cc metrics.cc process_usage.cc recent_calls.cc status_page.cc
  PUBLIC attnd_server_base attnd_server_memory
  PRIVATE absl::str_format ${PROMETHEUS_LIBRARY} ${MICROHTTPD_LIBRARY})
target_include_directories(attnd_server_metrics SYSTEM
                           PRIVATE ${PROMETHEUS_INCLUDE_DIR} ${MICROHTTPD_INCLUDE_DIR})
