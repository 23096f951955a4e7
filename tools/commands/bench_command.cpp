#include "core/checked.hpp"
#include "net/auth/token.hpp"
#include "tools/bench/measure.hpp"
#include "tools/bench/output.hpp"
#include "tools/bench/remote.hpp"
#include "tools/bench/rows.hpp"
#include "tools/bench/updates.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/machine.hpp"
#include "tools/commands/commands.hpp"
#include "tools/latency/latency.hpp"

namespace shardwire::tools {
namespace {

std::int64_t bytes_of_rank(const Reshard& reshard, const layout::MeshLayout& mesh,
                           std::int64_t rank) {
  const Model one_tensor = uniform_model(reshard.shape, reshard.dtype, 1);
  return checked_multiply(total_bytes(shard_model(one_tensor, mesh, rank)), reshard.tensors);
}

/// Too much would take the machine down, since memory is only claimed when it is touched.
void check_case_fits(const bench::BenchCommand& command, const Reshard& reshard) {
  check_volume_count(reshard.from);
  std::int64_t shards = 0;
  for (std::int64_t rank = 0; rank < reshard.from.world_size(); ++rank) {
    shards = checked_add(shards, bytes_of_rank(reshard, reshard.from, rank));
  }
  std::int64_t needed = 0;
  for (std::int64_t reader = 0; reader < command.readers; ++reader) {
    const std::int64_t rank = bench::seen_by_reader(reshard, reader).rank;
    needed = checked_add(needed, bytes_of_rank(reshard, reshard.to, rank));
  }
  if (command.updates) {
    // The shards have their values, three snapshots and a plain copy. The worker has a staged copy,
    // a reference and a stuck twin.
    check_memory_fits(checked_add(checked_multiply(shards, 6), checked_multiply(needed, 4)),
                      "the volumes, the readers and their copies");
    return;
  }
  if (!command.connect.empty()) {
    check_memory_fits(needed, "the readers");
    return;
  }
  needed = checked_add(needed, shards);
  check_memory_fits(needed, "the volumes and the readers");
  const std::vector<std::string>& named = command.transport.transports;
  const bool may_copy = named.empty() || named.front() == "local" || named.front() == "ucx";
  if (command.ceilings && may_copy && command.memory == SourceMemory::Volume) {
    check_memory_fits(checked_add(needed, shards),
                      "without --no-ceiling, the volumes, the readers and the plain copy");
  }
}

bench::Result run_case(const bench::BenchCommand& command, const bench::Case& chosen) {
  const Reshard& reshard = chosen.reshard;
  SyntheticVolumeJob job{.model = uniform_model(reshard.shape, reshard.dtype, reshard.tensors),
                         .layout = reshard.from,
                         .transport = command.transport,
                         .memory = command.memory,
                         .gpu = command.volume_gpu.value_or(command.gpu),
                         .serves_plain_streams = command.ceilings};
  // The reader's devices mean nothing on another host.
  if (!command.volume_devices.empty() || !command.connect.empty()) {
    job.transport.devices = command.volume_devices;
  }
  if (command.connect.empty()) {
    const std::string token = make_private_token();
    const SyntheticCluster cluster(job, {.token = token});
    return bench::measure(command, chosen, cluster.facts(), token);
  }
  const std::string token = net::resolve_token("");
  const bench::RemoteCluster cluster(command.connect, token, job, command.timeout);
  return bench::measure(command, chosen, cluster.facts(), token);
}

void run_updates(const bench::BenchCommand& command, const std::vector<bench::Case>& cases) {
  std::vector<bench::UpdateResult> results;
  for (const bench::Case& chosen : cases) {
    for (const bench::UpdateResult& result : bench::measure_updates(command, chosen)) {
      const Record record = bench::to_record(results.emplace_back(result));
      if (command.json) record.print();
      if (command.csv) print((results.size() == 1 ? record.csv_header() : "") + record.csv_row());
    }
  }
  if (!command.json && !command.csv) print(bench::describe(results));
}

void run_latency(const bench::BenchCommand& command) {
  const std::vector<latency::Result> results = latency::measure(command);
  if (command.csv) print(latency::to_record(results.front()).csv_header());
  for (const latency::Result& result : results) {
    if (command.json) latency::to_record(result).print();
    if (command.csv) print(latency::to_record(result).csv_row());
  }
  if (!command.json && !command.csv) print(latency::describe(results));
}

}  // namespace

void execute(const bench::BenchCommand& command) {
  if (!command.listen.empty()) {
    bench::listen_for_cases(command);
    return;
  }
  if (command.latency) {
    run_latency(command);
    return;
  }
  const std::vector<bench::Case> cases = bench::choose_cases(command);
  for (const bench::Case& chosen : cases) check_case_fits(command, chosen.reshard);
  // So that a missing GPU is reported before any process starts.
  allocate_tensor({1}, DType::UInt8, device_for(command.memory, command.gpu));
  if (command.updates) {
    run_updates(command, cases);
    return;
  }

  std::vector<bench::Result> results;
  const auto print_table = [&] {
    if (!command.json && !command.csv && !results.empty()) print(bench::describe(results));
  };
  for (const bench::Case& chosen : cases) {
    try {
      results.push_back(run_case(command, chosen));
    } catch (const Error& error) {
      print_table();
      throw cases.size() == 1 ? error : in_context(chosen.name, error);
    }
    const Record record = bench::to_record(results.back(), command.memory);
    if (command.json) record.print();
    if (command.csv) print((results.size() == 1 ? record.csv_header() : "") + record.csv_row());
  }
  print_table();
}

}  // namespace shardwire::tools
