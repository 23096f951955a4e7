#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/immovable.hpp"
#include "engine/memory/publication_digests.hpp"
#include "engine/memory/sampler.hpp"

namespace shardwire::engine {

/// What their framework tells of the parts that are served in place.
struct TrackedParts {
  struct Words {
    std::size_t entry = 0;
    Tracking tracking;
    /// The parts fill their storage, so a write to it cannot be to some other tensor.
    bool fills_storage = false;
  };

  struct InPlace {
    std::size_t entry = 0;
    const TensorView* tensor = nullptr;
  };
  explicit TrackedParts(std::span<const InPlace> parts);

  std::vector<Words> words;  ///< In order of entry.
  std::vector<Hold> owners;
  bool counts_all_writes = true;
};

/// The fingerprints of one publication, and the check that it is still as it was published.
///
/// Readers read the caller's memory one-sidedly, and nothing stops the caller from writing to it.
/// So the owner checks when it grants a lease, and again once the reader's data has landed.
class WriteGuard : Immovable {
 public:
  enum class Scope : std::uint8_t {
    Storage,   ///< Only that the memory is still there.
    Contents,  ///< Also that it has not been written to.
    AnyWrite,  ///< Even that no other view of a storage has been, where a false alarm does no harm.
  };

  struct Subject {
    std::shared_ptr<const Sampler> sampler;
    std::shared_ptr<PublicationDigests> digests;
    /// None if all of it is a copy, which cannot change.
    std::shared_ptr<const TrackedParts> in_place;
    /// Compares whole digests, where those cost little.
    bool exact = false;
    Scope scope = Scope::Contents;
    /// What a reader is told of a change, after "'KEY' was ...".
    Error consequence{ErrorCode::VerifyFailed, ""};
  };

  explicit WriteGuard(Subject subject);

  [[nodiscard]] PublicationDigests& digests() const { return *subject_.digests; }
  [[nodiscard]] bool can_change() const { return subject_.in_place != nullptr; }
  /// Takes the entries before `end` as they are now, unless it has already.
  void record(std::size_t end = SIZE_MAX);
  /// One for each entry.
  std::shared_ptr<const std::vector<std::uint64_t>> fingerprints();

  /// Throws if one of these entries has changed, and from then on.
  void check(std::size_t first = 0, std::size_t end = SIZE_MAX);
  /// Stricter than `check`, which gives the benefit of the doubt.
  [[nodiscard]] bool is_provably_unchanged();

 private:
  using Counts = std::array<std::uint32_t, 2>;

  [[nodiscard]] std::span<const TrackedParts::Words> words_of(std::size_t first,
                                                              std::size_t end) const;
  [[nodiscard]] std::optional<std::string> find_change(std::size_t first, std::size_t end) const;

  Subject subject_;
  std::mutex mutex_;
  std::shared_ptr<std::vector<std::uint64_t>> fingerprints_;
  std::vector<Counts> counts_;  ///< For each of the tracked parts.
  std::size_t recorded_ = 0;
  Clock::time_point all_checked_at_;
  std::optional<std::string> change_;
};

/// What an owner can tell of one version of one manifest.
struct KnownVersion {
  WriteGuard* guard = nullptr;  ///< While it is on offer.
  std::shared_ptr<const std::vector<std::uint64_t>> values;
  bool copies_only = false;  ///< The rest is retracted, and may be changing.
};
using KnownFingerprints = std::map<ManifestId, KnownVersion>;

/// Answers a reader that compares replicas. Throws VersionRevoked if too little is known.
wire::DigestsT answer(const wire::FingerprintRequestT& request, const KnownFingerprints& known);

}  // namespace shardwire::engine
