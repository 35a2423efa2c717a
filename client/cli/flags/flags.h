// These functions declare attnctl's flags. Each binds flags to options, which must outlive the
// parse.
#pragma once

#include <CLI/CLI.hpp>

#include "client/cli/lab/lab.h"
#include "client/cli/load/load.h"
#include "client/cli/load/sweep.h"
#include "client/cli/run/run.h"
#include "client/cli/saved/saved.h"

namespace attnd::cli {

// Each command's flags are in a file of their own.
void AddRunFlags(CLI::App& command, RunOptions& options, RandomShape& shape);
void AddLoadFlags(CLI::App& command, LoadOptions& options);
void AddLabFlags(CLI::App& command, LabOptions& options);
void AddCachesFlags(CLI::App& command, CachesOptions& options);
// Returns the subcommands that it added.
std::vector<CLI::App*> AddSavedCommands(CLI::App& saved, SavedOptions& options);

// Several commands share these flags.
void AddKvDTypeFlag(CLI::App& command, std::optional<DType>& kv_dtype, const char* help);
void AddSecurityFlags(CLI::App& command, client::ClientOptions& options);
void AddRequestFlags(CLI::App& command, InputOptions& inputs, client::CallOptions& call,
                     client::ClientOptions& connection);
// Call this after AddRequestFlags(). It returns the group of flags that it added.
CLI::App& AddShapeFlags(CLI::App& command, RandomShape& shape);

CLI::Validator Seconds(double least);
CLI::Validator Count(int64_t most);
CLI::Validator Number(double least, double most);

template <typename T>
CLI::Option* AddSweep(CLI::App& group, const std::string& name, std::vector<T>& values,
                      const SweepRange& range, const std::string& help) {
  const auto set = [&values, name, range](const std::string& text) {
    const absl::StatusOr<std::vector<double>> parsed = ParseSweep(text, range);
    if (!parsed.ok()) throw CLI::ValidationError(name, std::string(parsed.status().message()));
    values.assign(parsed->begin(), parsed->end());
  };
  return group.add_option_function<std::string>(name, set, help)->type_name("LIST");
}

// Adds a flag that takes one of the names in `choices`, and stores that name's value.
template <typename T>
CLI::Option* AddChoice(CLI::App& group, const std::string& name, T& value,
                       const std::map<std::string, T>& choices, const std::string& help) {
  const auto set = [&value, choices](const std::string& word) { value = choices.at(word); };
  return group.add_option_function<std::string>(name, set, help)->check(CLI::IsMember(choices));
}

}  // namespace attnd::cli
