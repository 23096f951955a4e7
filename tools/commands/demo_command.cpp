#include <fmt/core.h>

#include "core/text.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/progress_bar.hpp"
#include "tools/cli/record.hpp"
#include "tools/commands/commands.hpp"
#include "tools/synthetic/cluster.hpp"
#include "tools/synthetic/pattern.hpp"

namespace shardwire::tools {
namespace {

constexpr std::string_view kHeld = "2:S(0)";
constexpr std::string_view kWanted = "4:S(1)";
constexpr std::string_view kPicture = R"(
  2 volume processes          4 readers want its
  hold each matrix by rows    columns instead
  ┌───────────────────────┐   ┌─────┬─────┬─────┬─────┐
  │       volume 0        │   │     │     │     │     │
  ├───────────────────────┤ → │  0  │  1  │  2  │  3  │
  │       volume 1        │   │     │     │     │     │
  └───────────────────────┘   └─────┴─────┴─────┴─────┘
)";
constexpr int kBarWidth = 20;

/// With the tensors of a Llama.
Model small_transformer() {
  constexpr std::int64_t kLayers = 4;
  constexpr std::int64_t kVocabulary = 8192;
  constexpr std::int64_t kHidden = 512;
  constexpr std::int64_t kKeyValue = 128;
  constexpr std::int64_t kIntermediate = 1536;

  Model model;
  const auto add = [&](const std::string& name, const Shape& shape) {
    model.push_back({name + ".weight", DType::BFloat16, shape});
  };
  add("embed_tokens", {kVocabulary, kHidden});
  for (std::int64_t i = 0; i < kLayers; ++i) {
    const std::string layer = fmt::format("layers.{}.", i);
    add(layer + "input_layernorm", {kHidden});
    add(layer + "self_attn.q_proj", {kHidden, kHidden});
    add(layer + "self_attn.k_proj", {kKeyValue, kHidden});
    add(layer + "self_attn.v_proj", {kKeyValue, kHidden});
    add(layer + "self_attn.o_proj", {kHidden, kHidden});
    add(layer + "post_attention_layernorm", {kHidden});
    add(layer + "mlp.gate_proj", {kIntermediate, kHidden});
    add(layer + "mlp.up_proj", {kIntermediate, kHidden});
    add(layer + "mlp.down_proj", {kHidden, kIntermediate});
  }
  add("norm", {kHidden});
  add("lm_head", {kVocabulary, kHidden});
  return model;
}

Report read_and_verify(Client& client, std::vector<Part> parts) {
  ProgressBar progress("reading");
  allocate_parts(parts);
  Report report = client.subscribe(kSyntheticModelName, parts)
                      .pull({.read = {.progress = progress.callback()}});
  verify_pattern(parts);
  return report;
}

std::string bar_line(std::string_view label, std::uint64_t bytes, std::uint64_t whole) {
  return fmt::format("  {:<11} {} {:>9}", label, format_bar(bytes, whole, kBarWidth),
                     format_bytes(bytes));
}

}  // namespace

void execute(const DemoCommand& command) {
  const Model model = small_transformer();
  const std::int64_t whole = total_bytes(model);
  const auto wanted = layout::MeshLayout::parse(kWanted);
  const SyntheticCluster cluster(
      {.model = model, .layout = layout::MeshLayout::parse(kHeld), .transport = command.transport});
  Client client = cluster.connect({.transport = command.transport});

  if (!command.json) {
    print(fmt::format("Resharding a small transformer ({}, bfloat16) from {} to {}.\n{}\n{}\n",
                      counted(model.size(), "tensor"), kHeld, kWanted, kPicture,
                      bar_line("whole model", whole, whole)));
  }
  for (std::int64_t rank = 0; rank < wanted.world_size(); ++rank) {
    const Report report = read_and_verify(client, shard_model(model, wanted, rank));
    if (command.json) {
      Record()
          .add("rank", rank)
          .add_traffic(report)
          .add("whole_bytes", whole)
          .add("verified", true)
          .print();
    } else {
      print(fmt::format("{} read in {:>7}  {}, {}\n",
                        bar_line(fmt::format("reader {}", rank), report.wire_bytes, whole),
                        format_time(report.transfer_seconds), report.transport, report.method));
    }
  }
  if (!command.json) print("\nEvery byte verified, and no process ever held the whole model.\n");
}

}  // namespace shardwire::tools
