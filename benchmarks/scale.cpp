#include "benchmarks/scale.hpp"

#include <malloc.h>

#include <fstream>

#include "core/concurrency/deadline.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "shardwire/shardwire.hpp"
#include "tools/synthetic/cluster.hpp"
#include "tools/synthetic/pattern.hpp"

namespace shardwire::tools {
namespace {

std::int64_t status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stoll(line.substr(field.size())) * kKiB;
  }
  return 0;
}

Record pull_rows(std::int64_t rows) {
  constexpr std::int64_t kColumns = 256;
  const TransportOptions transport{.transports = {"local"}, .token = make_private_token()};
  const Registry registry({.token = transport.token});
  std::vector<Part> held;
  held.reserve(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    held.push_back({"table",
                    {.dtype = DType::BFloat16, .shape = {1, kColumns}},
                    Slice{{row, 0}, {1, kColumns}},
                    Shape{rows, kColumns}});
  }
  std::vector<Part> wanted = held;
  allocate_parts(held);
  allocate_parts(wanted);
  fill_with_pattern(held);
  clear_parts(wanted);
  Volume volume(registry.address(), {.transport = transport});
  Client client(registry.address(), {.transport = transport});
  const PeakMemory memory;
  const auto start = Clock::now();
  Share share = volume.share("model", held);
  share.publish(1);
  client.subscribe("model", wanted).pull();
  const Seconds took = Clock::now() - start;
  verify_pattern(wanted);
  return Record().add("parts", rows).add("seconds", took.count()).add("bytes", memory.bytes());
}

}  // namespace

Model expert_model(std::int64_t rows, std::int64_t columns) {
  Model model;
  for (int layer = 0; layer < 48; ++layer) {
    for (int expert = 0; expert < 128; ++expert) {
      const std::string name = fmt::format("model.layers.{}.mlp.experts.{}.", layer, expert);
      model.push_back({name + "gate_proj.weight", DType::BFloat16, {rows, 2 * columns}});
      model.push_back({name + "up_proj.weight", DType::BFloat16, {rows, 2 * columns}});
      model.push_back({name + "down_proj.weight", DType::BFloat16, {2 * rows, columns}});
    }
  }
  return model;
}

std::int64_t heap_bytes() {
  const struct mallinfo2 heap = ::mallinfo2();
  return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
}

PeakMemory::PeakMemory() {
  ::malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;  // Resets the peak.
  start_ = status_bytes("VmRSS:");
}

std::int64_t PeakMemory::bytes() const {
  return status_bytes("VmHWM:") - start_;
}

Record measure_parts() {
  pull_rows(10);
  return Record().add("few", pull_rows(1000)).add("many", pull_rows(10000));
}

}  // namespace shardwire::tools
