#include <fmt/core.h>

#include "core/tensor.hpp"
#include "core/text.hpp"
#include "shardwire/client.hpp"
#include "tools/commands.hpp"
#include "tools/console.hpp"
#include "tools/record.hpp"

namespace shardwire::tools {
namespace {

void print_record(const KeyInfo& info) {
  std::vector<Record> shards;
  for (const ShardInfo& shard : info.shards) {
    shards.emplace_back()
        .add("volume", shard.volume)
        .add("slice", shard.slice)
        .add("shape", shard.local_shape);
  }
  Record()
      .add("key", info.key)
      .add("kind", info.kind == ValueKind::Bytes ? "bytes" : "tensor")
      .add("dtype", to_string(info.dtype))
      .add("shape", info.shape)
      .add("version", info.version)
      .add("readable", info.missing.empty())
      .add("missing", info.missing)
      .add("shards", shards)
      .print();
}

void print_table(const std::vector<KeyInfo>& keys) {
  std::vector<std::vector<std::string>> rows = {
      {"key", "dtype", "shape", "size", "shards", "version", "state"}};
  std::vector<std::string> problems;
  for (const KeyInfo& info : keys) {
    rows.push_back({printable(info.key),
                    std::string(info.kind == ValueKind::Bytes ? "bytes" : to_string(info.dtype)),
                    format_shape(info.shape), format_bytes(count_bytes(info.shape, info.dtype)),
                    std::to_string(info.shards.size()), std::to_string(info.version),
                    info.missing.empty() ? "ready" : "incomplete"});
    if (!info.missing.empty()) {
      problems.push_back(printable(fmt::format("{}: {}", info.key, info.missing)));
    }
  }
  print(format_table(rows, 3));
  if (!problems.empty()) print(fmt::format("\n{}\n", join(problems, "\n", 5)));
}

}  // namespace

void execute(const ListCommand& command) {
  // No tensor is read, so no device needs opening.
  Client client(command.registry, {.transport = {.transports = {"tcp"}}});
  const std::vector<KeyInfo> keys = client.list(command.prefix);
  if (command.json) {
    for (const KeyInfo& info : keys) print_record(info);
  } else if (keys.empty()) {
    print("no keys\n");
  } else {
    print_table(keys);
  }
}

}  // namespace shardwire::tools
