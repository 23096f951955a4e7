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
#include "net/rpc/message.hpp"

namespace shardwire::engine {

/// The digest of `part` of a shard whose offsets count from `base`, on the host or a GPU. Each byte
/// is weighted by its place in the whole tensor, so layouts do not matter and parts add up.
std::uint64_t digest_of(const TensorType& type, const layout::Shard& shard, const std::byte* base,
                        const layout::Selection& part);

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

  void record_all();
  /// Without a digest, it takes one.
  void record(std::size_t entry, std::optional<std::uint64_t> digest = {});
  bool has_all();
  /// The first of these entries that was recorded and has changed.
  std::optional<std::size_t> find_change(std::size_t first = 0, std::size_t end = SIZE_MAX);

  /// The digest of a part as it is now. Unlike `digests`, it reads no more than that.
  [[nodiscard]] std::uint64_t measure_part(std::size_t entry, const layout::Selection& part) const;

  /// One for each of `parts`. Throws VerifyFailed if it finds that the entry has changed.
  /// `before_pass` may throw, to end the work.
  std::vector<std::uint64_t> part_digests(std::size_t entry,
                                          std::span<const layout::Selection> parts,
                                          const std::function<void()>& before_pass);

 private:
  struct Known {
    std::uint64_t whole = 0;
    std::map<std::vector<std::vector<layout::Interval>>, std::uint64_t> parts;
  };

  /// Of all of the entry, if no part is given.
  [[nodiscard]] std::uint64_t measure(std::size_t entry, const layout::Selection* part) const;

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
