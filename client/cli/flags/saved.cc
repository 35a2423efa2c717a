#include "client/cli/flags/flags.h"

namespace attnd::cli {

std::vector<CLI::App*> AddSavedCommands(CLI::App& saved, SavedOptions& options) {
  using Action = SavedOptions::Action;
  saved.require_subcommand(1);
  const auto add = [&](const char* word, Action action, const char* help) {
    CLI::App* const command = saved.add_subcommand(word, help);
    command->callback([&options, action] { options.action = action; });
    if (action != Action::kList) {
      command->add_option("name", options.name, "The context's name")->required();
    }
    return command;
  };
  CLI::App* const list = add("list", Action::kList, "List this tenant's saved contexts");
  CLI::App* const save = add("save", Action::kSave, "Save a file's K and V under a name");
  CLI::App* const read = add("read", Action::kRead, "Write a saved context's K and V to a file");
  CLI::App* const remove = add("delete", Action::kDelete, "Delete a saved context");

  save->add_option("--inputs", options.path,
                   "A .safetensors or .npz file of the tensors layers.N.k and layers.N.v")
      ->required();
  AddChoice<std::optional<DType>>(
      *save, "--dtype", options.dtype,
      {{"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}, {"fp32", DType::kFloat32}},
      "Convert them to this");
  AddKvDTypeFlag(*save, options.kv_dtype, "Have the server keep them in this");
  save->add_option("--value-in-key", options.value_in_key,
                   "Take this many first columns of each k as its v. The file then has no v")
      ->check(Count(kMaxHeadDim));
  save->add_option_function<double>(
          "--ttl", [&options](double seconds) { options.save.ttl = absl::Seconds(seconds); },
          "The context ends after this long (default: never)")
      ->check(Seconds(0.1));
  const auto add_notes = [&options](const std::vector<std::string>& notes) {
    for (const std::string& note : notes) {
      const size_t equals = note.find('=');
      if (equals == std::string::npos) {
        throw CLI::ValidationError("--metadata", "got " + note + ", expected KEY=VALUE");
      }
      options.save.metadata[note.substr(0, equals)] = note.substr(equals + 1);
    }
  };
  save->add_option_function<std::vector<std::string>>("--metadata", add_notes,
                                                      "A note, as KEY=VALUE. May be repeated")
      ->allow_extra_args(false);
  read->add_option("--out", options.path, "A .safetensors file")->required();
  return {list, save, read, remove};
}

void AddCachesFlags(CLI::App& command, CachesOptions& options) {
  CLI::Option* const evict =
      command
          .add_option("--evict", options.evict, "Free this entry's memory (administrators only)")
          ->type_name("HANDLE");
  command.add_flag("--delete", options.delete_stored, "Delete a saved context from the store too")
      ->needs(evict);
}

}  // namespace attnd::cli
