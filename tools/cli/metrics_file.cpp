#include "tools/cli/metrics_file.hpp"

#include <utility>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"
#include "tools/cli/output_file.hpp"

namespace shardwire::tools {

MetricsFile::MetricsFile(MetricsFileOptions options, std::function<Metrics()> read)
    : options_(std::move(options)), read_(std::move(read)) {
  namespace fs = std::filesystem;
  if (options_.path.empty()) return;
  std::error_code unknown;
  if (fs::exists(options_.path, unknown) && !fs::is_regular_file(options_.path, unknown)) {
    invalid("cannot keep metrics in {}: it is not a plain file", options_.path.string());
  }
  write();
  options_.path = fs::canonical(options_.path);
  thread_ = start_thread("shardwire-stats", [this] { keep_writing(); });
}

MetricsFile::~MetricsFile() {
  if (!thread_.joinable()) return;
  stop_.request_stop();
  thread_.join();
  std::error_code ignored;
  std::filesystem::remove(options_.path, ignored);
}

void MetricsFile::write() const {
  const std::string text = prometheus_text(read_());
  OutputFile file(options_.path);
  file.write(std::as_bytes(std::span(text)));
  file.commit();
}

void MetricsFile::keep_writing() const {
  const Deadline until_stopped(Seconds::max(), stop_.get_token());
  for (bool failing = false; !stop_.stop_requested();) {
    try {
      until_stopped.sleep(options_.period);
      write();
      failing = false;
    } catch (...) {
      const Error error = current_error();
      if (error.code() == ErrorCode::Cancelled || std::exchange(failing, true)) continue;
      log(LogLevel::Warning, fmt::format("{}; trying on", error.what()));
    }
  }
}

}  // namespace shardwire::tools
