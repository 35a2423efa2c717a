#include "absl/strings/str_replace.h"
#include "client/cli/flags/flags.h"
#include "client/cli/tensor_io/layout.h"

namespace attnd::cli {

void AddRunFlags(CLI::App& command, RunOptions& options, RandomShape& shape) {
  InputOptions& inputs = options.inputs;
  CLI::Option* random = command.add_flag_callback(
      "--random", [&] { inputs.random.emplace(); }, "Draw q, k and v from a normal distribution");
  for (const std::string name : kInputNames) {
    const auto set = [&inputs, name](const std::string& text) {
      inputs.sources[name] = TensorSource::Parse(text);
    };
    command
        .add_option_function<std::string>("--" + absl::StrReplaceAll(name, {{"_", "-"}}), set,
                                          name + " from a .npy, .npz or .safetensors file")
        ->type_name("FILE[:NAME]");
  }
  command
      .add_option("--block-size", inputs.attention.block_size,
                  "The queries, and the keys, that an element of block_mask stands for")
      ->capture_default_str();
  command.add_option("--block-offset", inputs.attention.block_offset,
                     "The keys of block_mask's first column that come before k's");
  command
      .add_option("--inputs", inputs.archive_path, "A .npz or .safetensors file of those tensors")
      ->type_name("FILE");
  command
      .add_option("--layout", inputs.layout,
                  "The axes of q, k, v and the saved results: b batch, s length, h heads, d head "
                  "dim (default: bshd; PyTorch's is bhsd)")
      ->check(CLI::IsMember(std::vector<std::string>(kLayouts.begin(), kLayouts.end())))
      ->excludes(random);
  command
      .add_option("--out", options.outputs.out,
                  "Save out (.npy), or out and lse (.npz, .safetensors)")
      ->type_name("FILE");
  command.add_option("--lse", options.outputs.lse, "Save lse (.npy)")->type_name("FILE");
  command.add_flag("--verify", options.verify, "Check the result against the float64 reference");
  AddRequestFlags(command, inputs, options.call, options.connection);
  for (CLI::Option* option : AddShapeFlags(command, shape).get_options()) option->needs(random);
  command.callback([&] {
    if (inputs.random) inputs.random = shape;
  });
}

}  // namespace attnd::cli
