#include "core/fail.hpp"
#include "core/printable.hpp"
#include "core/text.hpp"
#include "shardwire/volume.hpp"
#include "tools/checkpoint/checkpoint.hpp"
#include "tools/checkpoint/packing.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/machine.hpp"
#include "tools/cli/progress_bar.hpp"
#include "tools/cli/record.hpp"
#include "tools/cli/retry.hpp"
#include "tools/cli/signals.hpp"
#include "tools/commands/commands.hpp"

namespace shardwire::tools {
namespace {

std::vector<Part> choose_shards(const ServeCommand& command, const Model& model) {
  for (const TensorSpec& tensor : model) {
    try {
      check_cuts(command.layout, command.rank, tensor.shape, tensor.dtype);
    } catch (const Error& error) {
      throw in_context(fmt::format("tensor '{}'", tensor.name), error);
    }
  }
  std::vector<Part> parts = shard_model(model, command.layout, command.rank);
  check_memory_fits(total_bytes(parts), "without a --layout of more ranks, the shards");
  return parts;
}

void load(const Checkpoint& checkpoint, const std::vector<Part>& parts) {
  ProgressBar progress("loading");
  const std::int64_t total = total_bytes(parts);
  std::int64_t loaded = 0;
  for (const Part& part : parts) {
    progress.update(loaded, total);
    checkpoint.load(part);
    loaded += part.tensor.num_bytes();
  }
}

void announce(const ServeCommand& command, const std::string& address, const Model& model,
              std::int64_t shard_bytes) {
  if (command.json) {
    Record()
        .add("address", address)
        .add("name", command.name)
        .add("layout", to_string(command.layout))
        .add("rank", command.rank)
        .add("version", command.version)
        .add("tensors", model.size())
        .add("shard_bytes", shard_bytes)
        .add("whole_bytes", total_bytes(model))
        .print();
    return;
  }
  print(fmt::format("{} rank {} of {} ({}, {} of {}) ready at {}\n", printable(command.name),
                    command.rank, to_string(command.layout), counted(model.size(), "tensor"),
                    format_bytes(shard_bytes), format_bytes(total_bytes(model)), address));
}

}  // namespace

void execute(const ServeCommand& command) {
  std::optional<Checkpoint> checkpoint(command.checkpoint);
  const Model model = checkpoint->model();
  std::vector<Part> parts = choose_shards(command, model);

  Volume volume = retry_until_present(command.timeout, [&] {
    return Volume(command.registry, {.transport = command.transport, .listen = command.listen});
  });
  const MetricsFile metrics(command.metrics, [&] {
    return volume.metrics({{"model", command.name}, {"rank", std::to_string(command.rank)}});
  });
  allocate_parts(parts, std::bind_front(&Volume::empty, volume));
  load(*checkpoint, parts);
  // The files may now be deleted, and their space comes back.
  checkpoint.reset();

  const ShareOptions options{.rank = command.rank,
                             .world_size = command.layout.world_size(),
                             .run = command.run,
                             .replace = command.replace};
  Share share = volume.share(command.name, parts, options);
  share.publish(command.version);
  announce(command, volume.address(), model, total_bytes(parts));
  wait_for_stop();
  volume.close();
}

}  // namespace shardwire::tools
