#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/concurrency/release_signal.hpp"
#include "datapath/peers/data_path.hpp"
#include "engine/memory/checked_part.hpp"
#include "engine/records/known_puts.hpp"
#include "engine/volume/held_shards.hpp"
#include "engine/volume/lease_table.hpp"
#include "shardwire/volume.hpp"

namespace shardwire::engine {

/// The keys that were put on one volume.
class KeyStore : Immovable {
 public:
  KeyStore(datapath::DataPath& data_path, registry::Directory& directory, LeaseTable& leases,
           Clock::duration patience);

  /// The last `byte_values` of `parts` are byte values.
  void put(std::span<const Part> parts, std::size_t byte_values, const PutOptions& options,
           const Deadline& deadline);
  /// `until_gone` is let go once the records are erased, and memory put in place is released.
  void withdraw(std::span<const PublicationId> publications, bool superseded,
                const Hold& until_gone);
  /// For a delete at `revision` that did not find this volume in the registry.
  void withdraw_key(const std::string& key, std::uint64_t revision);
  void clear();

 private:
  /// The memory of one publication.
  struct Stored {
    std::vector<Hold> until_released;  ///< First, so that it is let go last.
    Hold keep_alive;
    std::shared_ptr<datapath::Region> region;
    HeldShard shard;
  };
  struct Put {
    const Part* part;
    CheckedPart checked;
    Manifest manifest;
    std::shared_ptr<Stored> stored;
    std::shared_ptr<WriteGuard> guard;
    /// This volume's puts of the same slice and version, if the registry has them too.
    std::vector<PublicationId> twins;
  };
  using Existing = std::map<std::string, KnownPuts>;

  static Existing unread(std::span<const Put> puts);
  Existing look_up(std::span<Put> puts, const std::optional<std::uint64_t>& version,
                   std::uint64_t& revision, const Deadline& deadline);
  void read_rest(Existing& existing, const std::optional<PutVersion>& above,
                 const Deadline& deadline);
  void check_room(const std::string& key, const KnownPuts& known, std::size_t added,
                  const Deadline& deadline);
  std::shared_ptr<Stored> find(PublicationId publication);
  std::shared_ptr<Stored> repeated(const Put& put, bool versioned);
  void number(std::span<Put> puts);
  void store(std::span<Put> puts, bool copy);
  [[nodiscard]] std::shared_ptr<WriteGuard> guard(const Put& put) const;
  std::vector<PublicationId> overwritten(std::span<const Put> puts);
  Existing announce(std::span<Put> puts, const std::vector<PublicationId>& overwritten,
                    const Deadline& deadline);

  // In key_store_retiring.cpp:
  /// Returns once `released` is, and the memory of the puts that it has ended.
  void sweep(const Existing& existing, const ReleaseSignal& released, const Deadline& deadline);
  std::vector<registry::Range> retire(std::span<const PublicationId> publications,
                                      const LeaseTable::Withdrawal& withdrawal);
  void unlist(std::vector<registry::Range> records, const Hold& until_erased);

  datapath::DataPath& data_path_;
  registry::Directory& directory_;
  LeaseTable& leases_;
  Clock::duration patience_;
  /// Also held while a tally is submitted, so that the registry gets them in order.
  std::mutex mutex_;
  std::unordered_map<PublicationId, std::shared_ptr<Stored>> stored_;
  HeldShards held_;  ///< Of `stored_`.
  /// Put in place and withdrawn, but perhaps still being read.
  std::unordered_map<PublicationId, std::weak_ptr<Stored>> draining_;
};

}  // namespace shardwire::engine
