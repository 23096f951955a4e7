#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "endpoint/plan.hpp"
#include "endpoint/region_core.hpp"
#include "gpu/streams.hpp"

namespace shardwire::endpoint {

class BatchCore : Immovable {
 public:
  /// A RegionCopies, unchecked.
  struct Entry {
    std::shared_ptr<RegionCore> local;
    std::shared_ptr<const Descriptor> remote;
    std::span<const StridedCopy> copies;
  };

  BatchCore(std::shared_ptr<EndpointCore> endpoint, const std::vector<Entry>& entries, bool write,
            const PrepareOptions& options);

  static Handle<Report> post(std::shared_ptr<BatchCore> self, PostOptions options);
  /// `launched` stands for `options.streams`, if another thread has recorded it.
  Report run(const PostOptions& options, const gpu::Events& launched = {});
  [[nodiscard]] CallTracker& calls() { return calls_; }
  void close();

 private:
  std::vector<Pairing> pair_up(const std::vector<Entry>& entries, bool write);
  Report carry_out(const PostOptions& options, const Deadline& deadline,
                   const gpu::Events& launched);
  Report run_alone(const PostOptions& options, const Deadline& deadline,
                   const gpu::Events& launched);

  std::shared_ptr<EndpointCore> endpoint_;
  datapath::TrafficMeter& meter_;
  std::set<std::shared_ptr<RegionCore>> regions_;
  CallTracker calls_{"batch"};
  TimedMutex call_mutex_;
  std::atomic<int> running_ = 0;
  std::atomic<bool> instant_ = false;
  Seconds plan_time_{};
  std::set<Device> gpus_;

  std::vector<std::shared_ptr<datapath::Region>> memories_;
  std::unique_ptr<Plan> plan_;  ///< None once closed.
  std::deque<OnClose> followed_;
};

}  // namespace shardwire::endpoint
