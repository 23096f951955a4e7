#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

#include "core/concurrency/call.hpp"
#include "core/concurrency/task.hpp"
#include "core/concurrency/thread_pool.hpp"
#include "core/fail.hpp"
#include "datapath/peers/data_path.hpp"
#include "datapath/transfer/suspects.hpp"
#include "engine/catalog/catalog.hpp"
#include "engine/client/read_meter.hpp"
#include "engine/volume/volume_core.hpp"
#include "shardwire/client.hpp"

namespace shardwire::engine {

/// What a Client and its subscriptions have in common.
class ClientCore : Immovable {
 public:
  ClientCore(const std::string& registry, const ClientOptions& options)
      : method(options.method),
        failover_after(checked_duration(options.failover_after, "failover_after")),
        endpoint(options.transport),
        directory(registry::open_directory(registry, endpoint.network())),
        catalog(*directory),
        registry_(registry),
        relay_options_{options.transport, options.listen} {
    if (failover_after == Seconds{0}) invalid("failover_after must be more than 0 seconds");
  }
  ~ClientCore() { close(); }

  void close() {
    if (gate.in_forked_child()) return;
    gate.close([this] {
      if (relay_volume_) relay_volume_->close();
      // After their volume, so that none waits for its readers.
      subscriptions.close();
      directory->close();
      endpoint.close();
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
  static auto start(ThreadPool& pool, std::shared_ptr<void> owner,
                    const std::shared_ptr<Call>& call, Body body) {
    using Result = decltype(body(call->deadline()));
    /// Let go from the last member up, so that closing waits for what the body has captured.
    struct Work {
      std::shared_ptr<void> owner;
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

  Gate gate{"client"};
  Dependents subscriptions;
  Method method;
  Seconds failover_after;
  datapath::Endpoint endpoint;
  std::shared_ptr<registry::Directory> directory;
  Catalog catalog;
  datapath::Suspects suspects;
  std::atomic<std::uint64_t> plans_built = 0;
  std::atomic<std::uint64_t> failovers = 0;
  ReadMeter get_meter;
  ReadMeter pull_meter;
  Histogram lease_wait;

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
