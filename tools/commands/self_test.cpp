#include "tools/commands/self_test.hpp"

#include <optional>

#include "core/fail.hpp"
#include "core/printable.hpp"
#include "core/text.hpp"
#include "gpu/devices.hpp"
#include "tools/bench/measure.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/record.hpp"
#include "tools/cli/signals.hpp"
#include "verbs/verbs.hpp"

namespace shardwire::tools {
namespace {

/// A way from a volume's memory to a reader's.
struct TestedPath {
  TransportOptions transport;
  SourceMemory memory = SourceMemory::Volume;
  std::int64_t volume_gpu = 0;
  std::int64_t reader_gpu = 0;

  [[nodiscard]] std::string memory_name() const {
    if (memory != SourceMemory::Cuda) return std::string(to_string(memory));
    return fmt::format("cuda:{} to cuda:{}", volume_gpu, reader_gpu);
  }
};

std::int64_t count_gpus() {
  try {
    return std::ssize(gpu::devices());
  } catch (const Error&) {
    return 0;
  }
}

/// Each port by itself, so that a bad one cannot hide behind another, and then all together.
std::vector<std::vector<std::string>> sets_of_ports(const std::string& transport,
                                                    const std::vector<std::string>& devices) {
  if (transport == "ucx" || transport == "libfabric") return {devices};
  if (transport != "verbs") return {std::vector<std::string>()};
  const std::vector<std::string> ports = devices.empty() ? verbs::usable_ports() : devices;
  std::vector<std::vector<std::string>> sets;
  sets.reserve(ports.size() + 1);
  for (const std::string& port : ports) sets.push_back({port});
  if (ports.size() > 1) sets.push_back(ports);
  return sets;
}

std::vector<TestedPath> paths_over(const std::string& transport,
                                   const std::vector<std::string>& devices) {
  const std::int64_t gpus = count_gpus();
  std::vector<TestedPath> paths;
  for (const std::vector<std::string>& ports : sets_of_ports(transport, devices)) {
    const TransportOptions options{.transports = {transport}, .devices = ports};
    paths.push_back({options, SourceMemory::Volume});
    paths.push_back({options, SourceMemory::Caller});
    for (std::int64_t gpu = 0; gpu < gpus; ++gpu) {
      paths.push_back({options, SourceMemory::Cuda, gpu, gpu});
      if (transport == "local" && gpus > 1) {
        paths.push_back({options, SourceMemory::Cuda, gpu, (gpu + 1) % gpus});
      }
    }
  }
  return paths;
}

void print_trial(const TestedPath& path, Method method, std::string_view result,
                 const std::string& detail, bool json) {
  const std::string& transport = path.transport.transports.front();
  if (json) {
    Record::of_type("self_test")
        .add("result", result)
        .add("transport", transport)
        .add("devices", path.transport.devices)
        .add("memory", path.memory_name())
        .add("method", to_string(method))
        .add("detail", detail)
        .print();
    return;
  }
  const std::string way = fmt::format("{} {}", transport, join(path.transport.devices, ","));
  print(fmt::format("{:<8} {:<16} {:<17} {:<7} {}\n", result, printable(way), path.memory_name(),
                    to_string(method), printable(detail)));
}

/// Returns how many of the methods failed.
std::size_t test_path(const TestedPath& path, bool json) {
  // Short contiguous runs from two volumes, in more bytes than a staging slot holds.
  Reshard reshard{.shape = {2048, 768},
                  .tensors = 3,
                  .from = layout::MeshLayout::parse("2:S(0)"),
                  .to = layout::MeshLayout::parse("4:S(1)"),
                  .rank = 1};
  const bench::BenchCommand reader{.transport = path.transport,
                                   .memory = path.memory,
                                   .gpu = path.reader_gpu,
                                   .ceilings = false};
  const std::string token = make_private_token();
  std::optional<SyntheticCluster> volumes;
  std::size_t failures = 0;
  for (const Method method : {Method::Auto, Method::Direct, Method::Span, Method::Pack}) {
    reshard.method = method;
    try {
      if (!volumes) {
        volumes.emplace(
            SyntheticVolumeJob{uniform_model(reshard.shape, reshard.dtype, reshard.tensors),
                               reshard.from, path.transport, path.memory, path.volume_gpu},
            RegistryOptions{.token = token});
      }
      const Report read =
          bench::measure(reader, {"self-test", reshard, 1}, volumes->facts(), token).traffic;
      print_trial(path, method, "passed",
                  fmt::format("{} by {} in {}", format_bytes(read.useful_bytes), read.method,
                              counted(read.operations, "operation")),
                  json);
    } catch (const Error& error) {
      throw_if_stop_requested();
      // Some memory can be reached only by its owner, who must then pack it.
      const bool must_pack = error.code() == ErrorCode::Unsupported && volumes &&
                             (method == Method::Direct || method == Method::Span);
      print_trial(path, method, must_pack ? "skipped" : "failed", error.what(), json);
      if (!must_pack) ++failures;
    }
  }
  return failures;
}

}  // namespace

std::size_t run_self_test(const std::vector<std::string>& transports,
                          const std::vector<std::string>& devices, bool json) {
  std::size_t failures = 0;
  for (const std::string& transport : transports) {
    for (const TestedPath& path : paths_over(transport, devices)) failures += test_path(path, json);
  }
  return failures;
}

}  // namespace shardwire::tools
