#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "engine/catalog/pulls.hpp"
#include "engine/client/base_version.hpp"
#include "engine/client/published_keys.hpp"
#include "engine/client/relay.hpp"
#include "engine/read/share_reader.hpp"
#include "gpu/streams.hpp"

namespace shardwire::engine {

/// The state behind a Subscription.
class Subscriber : Immovable {
 public:
  /// With a `provider`, `parts` is what it returned first.
  Subscriber(std::shared_ptr<ClientCore> client, std::string name, std::vector<Part> parts,
             PartsProvider provider, SubscribeOptions options);

  [[nodiscard]] ClientCore& client() const { return *client_; }
  [[nodiscard]] std::shared_ptr<Call> begin_call(const PullOptions& options);
  /// With `stage_in`, it fills the staged copy and not the destinations.
  Report pull(const PullOptions& options, std::optional<StageMemory> stage_in,
              const Deadline& deadline, const gpu::Events& launched = {});
  /// For a pull that will run in the background.
  [[nodiscard]] gpu::Events record_events(const CudaStreams& streams) const;
  std::uint64_t commit(const CudaStreams& streams);

  [[nodiscard]] std::optional<std::uint64_t> version() const;
  [[nodiscard]] std::optional<std::uint64_t> staged_version() const;
  [[nodiscard]] std::string explain() const;
  [[nodiscard]] std::optional<std::uint64_t> available(Seconds timeout);
  [[nodiscard]] bool serves(std::span<const std::span<const std::byte>> memory);
  void retract();
  void release();
  [[nodiscard]] CallTracker& calls() { return calls_; }
  void close();

 private:
  /// The destinations, or the copy of them.
  struct Receiver {
    std::unique_ptr<ShareReader> reader;
    BaseVersion base;
  };
  /// What `commit` needs, which outlasts a move of the destinations.
  struct StagedVersion {
    RunVersion run_version;
    std::shared_ptr<const StagedParts> copy;
    std::vector<std::string> unread_keys;
  };
  /// A pull or a stage that holds its leases.
  struct Leased {
    LeaseSet& leases;
    const PullOptions& options;
    Clock::time_point planning_since;
    const Deadline& deadline;
  };

  /// Returns whether it has asked the provider.
  bool refresh_parts(const Deadline& deadline);
  void bind(std::vector<Part> parts);
  void choose_parts(const TrainingRun& run);
  Report pull_unnamed(const PullOptions& options, std::optional<StageMemory> stage_in,
                      const Deadline& deadline, const gpu::Events& launched);
  [[nodiscard]] ShareReader::Wanted wanted_by(const PullOptions& options,
                                              std::optional<StageMemory> stage_in,
                                              const Deadline& deadline,
                                              const gpu::Events& launched);
  /// Tells the registry of the staged version, or else of the one that is held.
  void announce();

  // In subscriber_reading.cpp:
  [[nodiscard]] std::optional<std::uint64_t> base_of(const Receiver& receiver,
                                                     const RunVersion& wanted,
                                                     const PullOptions& options) const;
  Report fill_live(const Leased& leased);
  Report check_served(const Leased& leased);
  Report read(ShareReader& reader, const Leased& leased, std::optional<std::uint64_t> base,
              const std::function<void(std::size_t)>& proven, const ReadOptions& options);

  // In subscriber_staging.cpp:
  void prepare_copy(StageMemory memory);
  Report fill_copy(const Leased& leased);
  void write_staged(const StagedVersion& staged, const CudaStreams& streams,
                    const Deadline& deadline);
  void replace_staged(std::optional<StagedVersion> staged);

  [[nodiscard]] std::string describe_other_names() const;
  std::optional<RunVersion> replace_held(std::optional<RunVersion> run_version);

  std::shared_ptr<ClientCore> client_;
  std::string name_;
  PartsProvider provider_;
  SubscribeOptions options_;
  SubscriptionId id_;
  CallTracker calls_{"subscription", client_->calls};
  Hold view_kept_;

  TimedMutex call_mutex_;  ///< Guards what follows, up to the mutex.
  PublishedKeys published_keys_;
  StagedParts::Rules rules_;
  Receiver live_;
  Receiver copy_;  ///< It has a reader from the first `stage` on.
  StageMemory copy_memory_{};
  std::unique_ptr<Relay> relay_;  ///< If it reshares.
  std::optional<PullRecords> records_;
  bool bound_ = false;  ///< The provider's last parts are the reader's.

  mutable std::mutex mutex_;
  std::optional<RunVersion> held_;
  std::optional<StagedVersion> staged_;
  std::optional<Report> last_report_;
  std::vector<std::pair<std::weak_ptr<Call>, std::stop_source>> pulls_;  ///< And stages.
  std::set<Device> gpus_;  ///< Written under both locks.
};

}  // namespace shardwire::engine
