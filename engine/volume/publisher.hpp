#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/concurrency/release_signal.hpp"
#include "engine/catalog/announcer.hpp"
#include "engine/memory/binding.hpp"
#include "engine/quantize/maxima_exchange.hpp"
#include "engine/records/manifest_store.hpp"
#include "engine/records_generated.h"
#include "engine/volume/name_conflicts.hpp"
#include "engine/volume/volume_core.hpp"

namespace shardwire::engine {

/// The state behind a Share.
class Publisher : Immovable {
 public:
  /// With a `provider`, `parts` is what it returned first.
  Publisher(std::shared_ptr<VolumeCore> volume, std::string name, std::vector<Part> parts,
            PartsProvider provider, ShareOptions options);
  ~Publisher();

  [[nodiscard]] VolumeCore& volume() const { return *volume_; }
  void publish(std::uint64_t version, const CudaStreams& streams);
  void retract();
  void release();
  bool restore(const CudaStreams& streams);
  [[nodiscard]] bool serves(std::span<const std::span<const std::byte>> memory) const;
  void check_version(std::uint64_t version) const;
  void wait_pulled(std::int64_t readers, std::optional<std::uint64_t> version, Seconds timeout);
  [[nodiscard]] std::optional<std::uint64_t> version() const;
  [[nodiscard]] CallTracker& calls() { return calls_; }
  void close();

 private:
  struct Buffer {
    std::optional<std::uint64_t> version;  ///< Set while it is on offer.
    // Of the last version that it held:
    std::optional<std::uint64_t> last_version;
    PublicationId publication{};
    std::shared_ptr<WriteGuard> guard;
    std::shared_ptr<const datapath::Changes> changes;
    ReleaseSignal released;
    /// Of a share that is partly copied: the offer of those copies, which `retract` leaves.
    std::optional<PublicationId> copies;
    ReleaseSignal copies_released;
  };

  [[nodiscard]] Seconds longest_call() const;
  [[nodiscard]] record::MemberT state() const;
  void offer(std::uint32_t buffer, std::uint64_t version);
  /// With no `patience`, its readers may take as long as they need.
  void withdraw(Buffer& buffer, std::optional<Clock::duration> patience);
  std::uint32_t choose_snapshot_buffer(const Deadline& deadline);
  [[nodiscard]] std::optional<std::uint32_t> find_free_buffer() const;
  bool add_buffer();
  void withdraw_copies(Buffer& buffer);
  void withdraw_all();
  void await_readers(Buffer& buffer, const Deadline& deadline);
  void vacate(Buffer& buffer, const Deadline& deadline);
  void rebind(const std::vector<Part>& parts, const Deadline& deadline);

  void join(const Deadline& deadline);
  void fill_and_offer(std::uint64_t version, const CudaStreams& streams, const Call& call,
                      const Binding::CombineMaxima& combine);

  void unbind();
  void leave();
  void announce_manifest(const Deadline& deadline);
  void announce_state(bool first, const Deadline& deadline);
  void note_newer_run(const registry::Result& result);
  [[noreturn]] void refuse_replaced() const;

  std::shared_ptr<VolumeCore> volume_;
  std::string name_;
  PartsProvider provider_;
  ShareOptions options_;
  Clock::duration patience_;
  CallTracker calls_{"share", volume_->calls};

  TimedMutex call_mutex_;    ///< Guards what follows, up to the mutex.
  std::vector<Part> parts_;  ///< Kept unless a provider is asked for them each time.
  GpuParts gpu_parts_;
  std::shared_ptr<Binding> binding_;  ///< None from `release` until the next publish.
  std::shared_ptr<const TrackedParts> tracked_;
  std::optional<MaximaExchange> exchange_;  ///< With `quantize`.
  NameConflicts conflicts_{*volume_, name_, options_};
  Announcer announcer_{*volume_->directory};
  ManifestId announced_manifest_{};
  std::vector<std::unique_ptr<registry::SharedValue>> announced_lists_;
  std::string offer_key_;  ///< Of its record among the offers, if it has one.
  bool run_recorded_ = false;
  registry::Result first_announced_;  ///< Fixed before `state_.since` is set.
  std::vector<Buffer> buffers_;

  mutable std::mutex mutex_;
  record::MemberT state_;
  std::weak_ptr<const Binding> served_;  ///< While a version is on offer.
  bool replaced_ = false;
};

}  // namespace shardwire::engine
