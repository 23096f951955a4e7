#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/records/manifest.hpp"
#include "gpu/memory.hpp"
#include "net/rpc/reactor.hpp"
#include "shardwire/client.hpp"

namespace shardwire::engine {

/// What to read in place of a subscription's parts, when some cannot take the source's bytes as
/// they are: those that are cast, that are split finely, or that go to the caller's `load`.
///
/// Those go through a buffer. If it cannot hold them all, consecutive *groups* of parts take turns
/// in its halves, so that one is unloaded while the next arrives. For `stage` all parts lie in the
/// buffer, one for each that was given, in one group.
class StagedParts : Immovable {
 public:
  /// The source's type for each part, or none where it lacks the key.
  using Types = std::vector<std::optional<TensorType>>;
  struct Rules {
    bool cast = false;
    std::int64_t bytes = 0;  ///< Of the buffer.
    bool may_grow = false;   ///< For a tensor that cannot be cut.
    bool is_served =
        false;  ///< Then `load`, which may change its tensors, gets copies of what lasts.
    std::optional<StageMemory> whole_copy{};  ///< For `stage`. `bytes` then caps a call of `load`.
  };

  /// Whether any of them may need this.
  static bool is_needed(std::span<const Part> given, const Rules& rules);
  StagedParts(std::span<const Part> given, Types types, const Rules& rules);

  [[nodiscard]] const Types& types() const { return types_; }
  /// In the order of those given.
  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  /// For each, the given part that it is a piece of.
  [[nodiscard]] const std::vector<std::size_t>& origins() const { return origins_; }
  /// For each, the first that is the same destination. A later group's use of its memory is not.
  [[nodiscard]] const std::vector<std::size_t>& aliases() const { return aliases_; }
  /// Whether a part still holds the source's bytes once all have been read.
  [[nodiscard]] bool lasts(std::size_t part) const;
  /// Where each group of parts ends.
  [[nodiscard]] const std::vector<std::size_t>& ends() const { return ends_; }
  [[nodiscard]] bool has_any() const { return !placed_.empty(); }
  [[nodiscard]] std::int64_t staged_bytes() const { return staged_bytes_; }
  [[nodiscard]] std::int64_t buffer_bytes() const;
  [[nodiscard]] bool is_mostly_buffered() const;

  /// Copies a group that has arrived to its destinations, and gives the rest of it to `load`.
  void unload(std::size_t group, net::Reactor& reactor, const StagedLoader& load) const;

  // For a whole copy:
  /// Gives `load` the parts that are for it, a group at a time.
  void load_all(const StagedLoader& load) const;
  /// Where a GPU finds this part of the host's buffer. Null unless that is pinned.
  [[nodiscard]] const std::byte* pinned_on(Device device, const void* data) const;

 private:
  /// A part that lies in the buffer.
  struct Placed {
    Device device;
    std::optional<TensorView> destination;  ///< None if it goes to `load`.
    std::int64_t offset = 0;                ///< In its group.
  };

  void add(std::size_t origin, Part part, std::optional<Placed> placed = {});
  void add_pieces(std::size_t origin, const Part& part, const Rules& rules);
  /// False, having added nothing, if the part is to be read as it is.
  bool add_rewritten(std::size_t origin, const Part& part, const Rules& rules);
  void add_alias(std::size_t origin, std::size_t of, std::span<const Part> given,
                 const Rules& rules);
  [[nodiscard]] std::int64_t group_limit(const Rules& rules) const;
  void place(const Rules& rules);
  void allocate(Device device, std::int64_t size, const Rules& rules);
  [[nodiscard]] Part for_load(std::size_t part) const;

  Types types_;
  std::vector<Part> parts_;
  std::vector<std::size_t> origins_;
  std::vector<std::size_t> aliases_;
  std::map<std::size_t, Placed> placed_;  ///< By part. Aliases have none of their own.
  std::vector<std::size_t> ends_;
  std::map<Device, TensorView> buffers_;
  std::optional<Device> pins_for_;
  std::optional<gpu::PinnedPages> pinned_;  ///< After the buffers, which must outlast it.
  std::int64_t load_bytes_ = 0;
  std::int64_t staged_bytes_ = 0;
  bool copies_for_load_ = false;
};

}  // namespace shardwire::engine
