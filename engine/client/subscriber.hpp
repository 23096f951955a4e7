#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "engine/catalog/pulls.hpp"
#include "engine/client/published_keys.hpp"
#include "engine/client/relay.hpp"
#include "engine/read/share_reader.hpp"

namespace shardwire::engine {

/// The state behind a Subscription.
class Subscriber : Immovable {
 public:
  /// With a `provider`, `parts` is what it returned first.
  Subscriber(std::shared_ptr<ClientCore> client, std::string name, std::vector<Part> parts,
             PartsProvider provider, SubscribeOptions options);

  [[nodiscard]] ClientCore& client() const { return *client_; }
  [[nodiscard]] std::shared_ptr<Call> begin_call(const PullOptions& options);
  Report pull(const PullOptions& options, const Deadline& deadline);

  [[nodiscard]] std::optional<std::uint64_t> version() const;
  [[nodiscard]] std::string explain() const;
  [[nodiscard]] std::optional<std::uint64_t> available(Seconds timeout);
  [[nodiscard]] bool serves(std::span<const std::span<const std::byte>> memory);
  void retract();
  [[nodiscard]] CallTracker& calls() { return calls_; }
  void close();

 private:
  void bind(std::vector<Part> parts);
  void choose_parts(const TrainingRun& run);
  Report pull_unnamed(const PullOptions& options, const Deadline& deadline);
  [[nodiscard]] ShareReader::Wanted wanted_by(const PullOptions& options, const Deadline& deadline);
  Report move(LeaseSet& leases, const ReadOptions& options, Clock::time_point planning_since,
              const Deadline& deadline);
  Report read(LeaseSet& leases, const std::function<void(std::size_t)>& proven,
              const ReadOptions& options, Clock::time_point planning_since,
              const Deadline& deadline);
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
  std::set<Device> gpus_;
  std::unique_ptr<ShareReader> reader_;
  std::unique_ptr<Relay> relay_;  ///< If it reshares.
  std::optional<PullRecords> records_;
  bool bound_ = false;  ///< The provider's last parts are the reader's.

  mutable std::mutex mutex_;
  std::optional<RunVersion> held_;
  std::optional<Report> last_report_;
};

}  // namespace shardwire::engine
