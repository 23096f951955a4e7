#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/records/run_layout.hpp"

namespace shardwire::engine {

/// One version of one run. Only bytes of the same run version may combine.
struct RunVersion {
  std::uint64_t completed_at = 0;  ///< Tells apart the starts of a run that keeps its name.
  RunId run{};
  std::uint64_t version = 0;

  auto operator<=>(const RunVersion&) const = default;
};

/// The ranks of one run that have published.
struct TrainingRun {
  std::string name;
  RunId id{};
  std::vector<Member> members;
  /// The revision by which every member had published; 0 while `missing` says who has not.
  std::uint64_t completed_at = 0;
  std::string missing;
  /// It was complete, and has lost ranks since. It serves what those that are left hold.
  bool lost_ranks = false;
  bool is_of_workers = false;  ///< Its members are workers that stand in for the trainers.
  std::uint64_t reached = 0;   ///< Every rank has published this version or a later one.
  std::optional<std::uint64_t> offered;  ///< The newest that every rank still offers.
  std::shared_ptr<const RunLayout> layout = std::make_shared<RunLayout>();  ///< Of `members`.

  [[nodiscard]] bool complete() const { return completed_at != 0; }
  [[nodiscard]] std::uint64_t version() const { return offered.value_or(reached); }
  /// `key` comes without the share's name.
  [[nodiscard]] Located locate(const std::string& key, RunLayout::EmptyShards empty) const;
  [[nodiscard]] bool has(std::string_view key) const { return layout->has(key); }
  [[nodiscard]] std::vector<std::string> keys() const { return layout->keys(); }
};

/// A share's records as one look-up saw them. Later look-ups fetch only what has changed.
class ShareView {
 public:
  explicit ShareView(std::string name);

  /// The read that brings this view up to date, if the directory is still in `epoch`.
  [[nodiscard]] registry::Range changes(std::uint64_t epoch) const;
  /// As `ManifestReader::read`.
  using ReadManifests = std::function<std::vector<ManifestPtr>(std::span<const ByteSpan>)>;
  /// The view after that read. None if records were erased, which takes a read from scratch.
  [[nodiscard]] std::optional<ShareView> updated(const registry::Result& result,
                                                 const registry::RangeResult& range,
                                                 const ReadManifests& read_manifests) const;
  /// The view as it is now, if all that has happened is that all ranks of a large run have come to
  /// one offer. That is found out by counting, in bytes that do not grow with the ranks.
  [[nodiscard]] std::optional<ShareView> in_step(registry::Directory& directory,
                                                 const Deadline& deadline) const;

  /// This view less the members that have left. It spares reading the others' manifests again.
  [[nodiscard]] ShareView without_departed(registry::Directory& directory,
                                           const Deadline& deadline) const;

  [[nodiscard]] bool empty() const { return states_.empty(); }
  [[nodiscard]] bool was_never_shared() const { return empty() && completed_.revision == 0; }
  /// Those of all runs. One that has yet to publish may have no manifest.
  [[nodiscard]] std::vector<Member> members() const;
  /// The last run to complete; failing that the one that published last, which is incomplete.
  [[nodiscard]] const TrainingRun& run() const { return run_; }
  /// The revision by which the last run to complete did so, even if it has gone.
  [[nodiscard]] std::uint64_t last_completion() const {
    return run_.complete() ? run_.completed_at : completed_.revision;
  }
  /// Records that the run is complete, if its ranks have not. Otherwise an older run could be
  /// served again after this one has been read.
  void record_completion(registry::Directory& directory, const Deadline& deadline) const;
  /// Returns once the records may have changed, or at the deadline.
  void await_change(registry::Directory& directory, const Deadline& deadline) const;

 private:
  /// Takes over the layout of `earlier`, if it still holds.
  void choose_run(const TrainingRun& earlier);

  std::uint64_t epoch_ = 0;
  std::uint64_t revision_ = 0;
  record::CompletedT completed_;
  std::map<MemberId, std::shared_ptr<const record::MemberT>> states_;  ///< By member.
  std::map<std::string, ManifestPtr> manifests_;                       ///< By record key.
  std::set<std::string> record_keys_;
  bool lacks_lists_ = false;  ///< Of some manifest, so the next look-up starts from scratch.
  TrainingRun run_;
};

}  // namespace shardwire::engine
