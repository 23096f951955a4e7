#include <fmt/core.h>

#include "core/text.hpp"
#include "tools/bench/updates.hpp"
#include "tools/cli/console.hpp"

namespace shardwire::tools::bench {

Record to_record(const UpdateResult& result) {
  return Record()
      .add("case", result.case_name)
      .add("update", result.update)
      .add_traffic(result.traffic)
      .add("worker_bytes", result.worker_bytes)
      .add("publish_seconds", result.publish.count())
      .add("shards_copy_seconds", result.shards_copy.count())
      .add("fetch_seconds", result.fetch.count())
      .add("pause_seconds", result.pause.count())
      .add("worker_copy_seconds", result.worker_copy.count());
}

std::string describe(const std::vector<UpdateResult>& results) {
  std::vector<std::vector<std::string>> rows = {
      {"case", "update", "by", "wire", "publish", "x copy", "fetch", "pause", "x copy"}};
  for (const UpdateResult& result : results) {
    const auto wire = static_cast<double>(result.traffic.wire_bytes);
    rows.push_back(
        {result.case_name, result.update, result.traffic.transport + ' ' + result.traffic.method,
         fmt::format("{:.3f}x", wire / static_cast<double>(result.worker_bytes)),
         format_time(result.publish), fmt::format("{:.2f}", result.publish / result.shards_copy),
         format_time(result.fetch), format_time(result.pause),
         fmt::format("{:.2f}", result.pause / result.worker_copy)});
  }
  return format_table(rows, 3) +
         "\nwire: over the worker's bytes. x copy: over a plain copy of the same end's weights.\n";
}

}  // namespace shardwire::tools::bench
