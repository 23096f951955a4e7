#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "core/limits.hpp"
#include "datapath/transports.hpp"
#include "engine/records/located.hpp"
#include "gpu/digest.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {

/// Takes the digests of parts of shards: those on the host at once, and those on a GPU together.
/// Each byte is weighted by its place in the whole tensor, so layouts do not matter and parts add
/// up.
class DigestBatch {
 public:
  /// The shard's offsets count from `base`, which must last until the next `flush`. It is null
  /// for an empty shard.
  void add(const TensorType& type, const layout::Shard& shard, std::byte* base, Device device,
           const layout::Selection& part);
  /// Finishes those that were added. Returns all digests so far, in order.
  const std::vector<std::uint64_t>& flush();

 private:
  std::vector<std::uint64_t> sums_;
  std::size_t flushed_ = 0;
  std::map<Device, std::vector<gpu::PlacedBytes>> on_gpus_;  ///< Tags count from `flushed_`.
};

/// Shards whose `digest_cost` adds up to no more are digested in under a millisecond.
inline constexpr std::int64_t kCheapDigests = 2 * kMiB;
constexpr std::int64_t digest_cost(std::int64_t bytes) {
  return std::min(bytes, kCheapDigests) + (16 * kKiB);
}

/// The digests of one publication. The first digest of a whole entry is recorded, and the
/// digest of a part is given out only if the whole still matches that.
class PublicationDigests : Immovable {
 public:
  PublicationDigests(ManifestPtr manifest, std::uint32_t buffer,
                     const datapath::Transports& transports)
      : manifest_(std::move(manifest)), buffer_(buffer), regions_(transports.published) {}

  [[nodiscard]] const Manifest& manifest() const { return *manifest_; }

  struct EntryPart {
    std::size_t entry = 0;
    const layout::Selection* part = nullptr;  ///< With none, all of the entry.
  };

  /// Takes the digests of those of these entries that have none.
  void record_all(std::size_t first = 0, std::size_t end = SIZE_MAX);
  /// Without a digest, it takes one.
  void record(std::size_t entry, std::optional<std::uint64_t> digest = {});
  bool has_all();
  /// The first of these entries that was recorded and has changed.
  std::optional<std::size_t> find_change(std::size_t first = 0, std::size_t end = SIZE_MAX);

  /// The digests of parts as they are now. Unlike `part_digests`, it reads no more than those.
  [[nodiscard]] std::vector<std::uint64_t> measure_parts(std::span<const EntryPart> parts) const;

  /// One for each of `parts`. Throws VerifyFailed if it finds that an entry has changed.
  /// `before_pass` may throw, to end the work.
  std::vector<std::uint64_t> part_digests(std::span<const EntryPart> parts,
                                          const std::function<void()>& before_pass);

 private:
  struct Known {
    std::uint64_t whole = 0;
    std::map<std::vector<std::vector<layout::Interval>>, std::uint64_t> parts;
  };

  void validate(std::span<const EntryPart> parts) const;
  [[nodiscard]] std::vector<std::uint64_t> measure(
      std::span<const EntryPart> parts, const std::function<void()>& before_pass = {}) const;
  [[nodiscard]] std::optional<std::size_t> first_changed(
      std::span<const EntryPart> wholes, const std::function<void()>& before_pass = {}) const;

  ManifestPtr manifest_;
  std::uint32_t buffer_;
  std::shared_ptr<transport::RegionTable> regions_;
  std::mutex mutex_;  ///< Held while measuring, so that readers who ask the same share one pass.
  std::map<std::size_t, Known> known_;
};

/// Answers a reader from the publications that its lease holds.
wire::DigestsT answer(const wire::DigestRequestT& request,
                      std::span<PublicationDigests* const> held,
                      const std::function<void()>& before_pass);

}  // namespace shardwire::engine
