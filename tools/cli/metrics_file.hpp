#pragma once

#include <filesystem>
#include <functional>
#include <stop_token>
#include <thread>

#include "core/immovable.hpp"
#include "shardwire/metrics.hpp"
#include "shardwire/options.hpp"

namespace shardwire::tools {

struct MetricsFileOptions {
  std::filesystem::path path;  ///< Empty for none.
  Seconds period{5};
};

/// Keeps Prometheus text in a file, as node_exporter's textfile collector wants it: replaced whole,
/// and removed at the end so that it is not scraped for ever.
class MetricsFile : Immovable {
 public:
  /// Throws if the first write fails. Later failures are warnings.
  MetricsFile(MetricsFileOptions options, std::function<Metrics()> read);
  ~MetricsFile();

 private:
  void write() const;
  void keep_writing() const;

  MetricsFileOptions options_;
  std::function<Metrics()> read_;
  std::stop_source stop_;
  std::thread thread_;
};

}  // namespace shardwire::tools
