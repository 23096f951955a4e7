#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/read/reading.hpp"
#include "engine/records/share_view.hpp"

namespace shardwire::engine {

/// What a subscription that reshares knows of the others, and which of them it reads from.
///
/// Those with one layout form a chain in order of arrival, which costs each link one copy, and a
/// binary tree where the chain would grow too long. The first of a layout takes what it can from
/// the other layouts, so a byte leaves the trainers once.
class RelaySelector : Immovable {
 public:
  RelaySelector(ReadContext& context, std::string name)
      : context_(context), name_(std::move(name)) {}

  /// Forgets all. With `verified`, only those that verify what they pull will count.
  void reset(bool verified);
  /// Looks them up, leaving out the member `self`. Returns the editions on offer that are not
  /// superseded in `view`, newest first.
  std::vector<RunVersion> look(const ShareView& view, MemberId self, const Deadline& deadline);
  /// Takes the records that were there when the member `self` added its own. Since it will wait
  /// only for these, no wait is part of a cycle.
  void joined(std::vector<registry::Record> records, MemberId self, std::size_t waves);

  /// Those to read `run_version` from, as if they were the ranks of a run.
  const TrainingRun& choose(const RunVersion& run_version, const SourceIds& avoid,
                            const Deadline& deadline);

 private:
  void learn(std::vector<registry::Record> records, MemberId self);
  [[nodiscard]] std::vector<record::RelayT> pick(const RunVersion& run_version,
                                                 const SourceIds& avoid) const;
  void fetch_manifests(const std::vector<record::RelayT>& picks, const Deadline& deadline);

  ReadContext& context_;
  std::string name_;
  bool verified_ = false;
  std::vector<record::RelayT> relays_;  ///< In order of arrival.
  std::uint64_t own_layout_ = 0;
  std::size_t chain_length_ = 1;
  std::map<ManifestId, ManifestPtr> manifests_;  ///< Of the last choice.
  std::optional<std::pair<RunVersion, SourceIds>> chosen_for_;
  TrainingRun chosen_;
};

}  // namespace shardwire::engine
