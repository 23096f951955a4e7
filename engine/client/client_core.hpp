#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "core/concurrency/call.hpp"
#include "core/concurrency/task.hpp"
#include "core/concurrency/thread_pool.hpp"
#include "datapath/traffic_meter.hpp"
#include "engine/read/read_context.hpp"
#include "engine/volume/volume_core.hpp"
#include "shardwire/client.hpp"

namespace shardwire::engine {

/// A client's gets, or its pulls.
struct ReadMeter {
  datapath::TrafficMeter traffic;
  Histogram plan_time;

  void add(const Report& report) noexcept {
    plan_time.observe(report.plan_seconds);
    traffic.add(report);
  }

  void read_out(const std::string& call, MetricList& list) const {
    traffic.read_out(call, list);
    list.histogram("plan_seconds", "From a call's start to its first byte, waits included.",
                   plan_time, {{"call", call}});
  }
};

/// What a Client and its subscriptions have in common.
class ClientCore : public ReadContext {
 public:
  ClientCore(const std::string& registry, const ClientOptions& options)
      : ReadContext(registry, options),
        registry_(registry),
        relay_options_{options.transport, options.listen} {}
  ~ClientCore() { close(); }

  void close() {
    if (calls.in_forked_child()) return;
    calls.close([this] {
      if (relay_volume_) relay_volume_->close();
      // After their volume, so that none waits for its readers.
      subscriptions.close();
      directory->close();
      data_path.close();
    });
    close_task_pool(fetches);
    close_task_pool(pulls);
  }

  /// Serves the subscriptions that reshare. It starts on first use, which must be within a call.
  std::shared_ptr<VolumeCore> relay_volume() {
    const std::lock_guard lock(mutex_);
    if (!relay_volume_) relay_volume_ = std::make_shared<VolumeCore>(registry_, relay_options_);
    return relay_volume_;
  }

  /// The same, or none if it has not started.
  std::shared_ptr<const VolumeCore> started_relay_volume() {
    const std::lock_guard lock(mutex_);
    return relay_volume_;
  }

  /// Runs `body` in the background, as `call`. It and the handle both keep `owner` alive.
  template <class Body>
  static auto start(ThreadPool& pool, Hold owner, const std::shared_ptr<Call>& call, Body body) {
    using Result = decltype(body(call->deadline()));
    /// Let go from the last member up, so that closing waits for what the body has captured.
    struct Work {
      Hold owner;
      std::unique_ptr<Inside> inside;
      std::shared_ptr<Call> call;
      Body body;
    };
    auto result = std::make_shared<Result>();
    auto task = make_process_bound<Task>(
        [result, activity = &call->leave_thread(),
         work = std::make_shared<Work>(Work{owner, nullptr, call, std::move(body)})] {
          work->inside = std::make_unique<Inside>(*activity);
          *result = work->body(work->call->deadline());
        },
        call->stop_source());
    if (!pool.submit([task] { task->run(); })) task->run();
    return Handle<Result>(std::move(owner), std::move(task), std::move(result));
  }

  CallTracker calls{"client"};
  Dependents subscriptions;
  ReadMeter get_meter;
  ReadMeter pull_meter;

  ThreadPool fetches{"shardwire-call", 64};
  /// A pull may wait for hours, so none queues behind another.
  ThreadPool pulls{"shardwire-call", SIZE_MAX};

 private:
  std::string registry_;
  VolumeOptions relay_options_;
  std::mutex mutex_;
  std::shared_ptr<VolumeCore> relay_volume_;
};

}  // namespace shardwire::engine
