// What attnctl prints: text for people, and one JSON object for programs. Each ends with a newline.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "attnd/client/reports.h"
#include "client/cli/lab/lab.h"
#include "client/cli/load/load.h"
#include "client/cli/run_command.h"

namespace attnd::cli {

std::string ToText(const client::ServerInfo& info);
std::string ToText(const RunReport& report);
std::string ToText(const LoadReport& report);
std::string ToText(const LabReport& report);
std::string ToText(const absl::Status& error);

std::string ToJson(const client::ServerInfo& info);
std::string ToJson(const RunReport& report);
std::string ToJson(const LoadReport& report);
std::string ToJson(const LabReport& report);
std::string ToJson(const absl::Status& error);

// Self-contained pages. `command` is the command line that made the report.
std::string ToHtml(const LoadReport& report, const std::string& command);
std::string ToHtml(const LabReport& report, const std::string& command);

// A line for each step.
std::string ToCsv(const LoadReport& report);
// The sweep's plot of memory.
std::string ToSvg(const LabReport& report);

inline const char* Name(client::Transport used) {
  if (used == client::Transport::kSharedMemory) return "shared memory";
  if (used == client::Transport::kCudaIpc) return "CUDA IPC";
  return used == client::Transport::kStream ? "stream" : "unary";
}

}  // namespace attnd::cli
