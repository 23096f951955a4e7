#include <algorithm>
#include <map>
#include <memory>

#include "core/checked.hpp"
#include "core/concurrency/thread.hpp"
#include "layout/copies.hpp"
#include "tools/bench/ceilings.hpp"
#include "tools/cli/console.hpp"
#include "tools/synthetic/pattern.hpp"
#include "tools/synthetic/plain_streams.hpp"
#include "verbs/devices/hardware.hpp"

namespace shardwire::tools::bench {
namespace {

struct PlainStream {
  PlainSocket socket;
  std::int64_t offset = 0;
  std::span<std::byte> destination;
};

/// Each reader gets from each volume as many bytes as it wants of it, in one piece a stream.
Baseline socket_baseline(const PreparedCase& prepared, std::int64_t streams_per_volume) {
  const auto streams = std::make_shared<std::vector<PlainStream>>();
  std::vector<TensorView> blocks;
  for (std::size_t reader = 0; reader < prepared.destinations.size(); ++reader) {
    std::map<std::size_t, std::int64_t> wanted;
    for_each_copy(seen_by_reader(prepared.reshard, reader),
                  [&](std::size_t, std::size_t volume, const StridedCopy& copy) {
                    wanted[volume] += layout::total_bytes(copy);
                  });
    const std::vector<Part>& parts = prepared.destinations[reader];
    blocks.push_back(on_gpu(parts.front()) ? allocate_tensor({total_bytes(parts)}, DType::UInt8)
                                           : parts.front().tensor);
    auto* next = static_cast<std::byte*>(blocks.back().data);
    for (const auto& [volume, bytes] : wanted) {
      const std::int64_t each = divide_up(bytes, streams_per_volume);
      for (std::int64_t offset = 0; offset < bytes; offset += each) {
        const std::span<std::byte> destination(next, std::min(each, bytes - offset));
        next += destination.size();
        streams->push_back({PlainSocket::dial(prepared.volumes[volume].plain_address,
                                              prepared.token, Deadline(kDefaultTimeout)),
                            offset, destination});
      }
    }
  }
  const auto pool = std::make_shared<ForkJoinPool>(streams->size());
  const auto read_all = [streams, pool, blocks] {
    pool->run(streams->size(), [&](std::size_t index) {
      PlainStream& stream = (*streams)[index];
      read_range(stream.socket, stream.offset, stream.destination);
    });
  };
  return {counted(streams->size(), "plain socket"), read_all, false};
}

/// In Gb/s of data, after the line code. The keys are those of ibv_port_attr.
std::optional<double> port_rate(const ibv_port_attr& port) {
  const std::map<int, double> lanes = {{1, 1}, {2, 4}, {4, 8}, {8, 12}, {16, 2}};
  const std::map<int, double> lane_rates = {{1, 2},      {2, 4},   {4, 8},   {8, 10},
                                            {16, 13.64}, {32, 25}, {64, 50}, {128, 100}};
  if (!lanes.contains(port.active_width) || !lane_rates.contains(port.active_speed)) return {};
  return lanes.at(port.active_width) * lane_rates.at(port.active_speed);
}

}  // namespace

std::vector<Baseline> socket_baselines(const PreparedCase& prepared) {
  // The most that the tcp transport opens to a volume.
  const std::int64_t most = std::min(4U, usable_processors());
  std::vector<Baseline> baselines = {socket_baseline(prepared, 1)};
  if (most > 1) baselines.push_back(socket_baseline(prepared, most));
  return baselines;
}

std::optional<double> line_rate(const std::vector<std::string>& devices) {
  const verbs::Hardware hardware = verbs::open_hardware(devices);
  double gigabits = 0;
  for (const verbs::Port& port : hardware.ports) {
    const std::optional<double> rate = port_rate(port.device->query_port(port.number));
    if (!rate) return {};
    gigabits += *rate;
  }
  return gigabits / 8;
}

}  // namespace shardwire::tools::bench
