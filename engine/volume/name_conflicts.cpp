#include "engine/volume/name_conflicts.hpp"

#include <map>
#include <utility>
#include <vector>

#include "core/text.hpp"
#include "datapath/peers/requests.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/records/run_history.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kAnswerLimit{3};

}  // namespace

std::optional<std::string> NameConflicts::find_alive(std::span<const record::MemberT> members,
                                                     const Deadline& deadline) {
  registry::Transaction look_up;
  for (const record::MemberT& member : members) {
    if (member.volume == volume_->data_path.address().id || silent_.contains(member.id)) return {};
    look_up.reads.push_back({record_keys::volume(member.volume), false});
  }
  const registry::Result volumes = volume_->directory->transact(std::move(look_up), deadline);

  // These connections end with the question: most jobs never talk to each other again.
  std::vector<std::shared_ptr<datapath::Peer>> peers;
  const Hold hang_up = on_release([&] {
    for (const auto& peer : peers) peer->close();
  });
  datapath::Requests requests(volume_->data_path);
  bool gone = false;
  std::string first;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (volumes.ranges[i].records.empty()) return {};
    const auto process = net::decode<record::ProcessT>(volumes.ranges[i].records.front().value);
    if (i == 0) {
      first = fmt::format("rank {} of {} is process {} on {}, at {}", members[i].rank,
                          members[i].world_size, process.pid, process.host, process.address);
    }
    wire::FingerprintRequestT question;
    question.member = members[i].id;
    peers.push_back(datapath::Peer::dial(volume_->data_path.network(),
                                         volume_->data_path.transports(),
                                         {process.id, process.address}));
    requests.send({.peer = peers.back(),
                   .verb = wire::Verb::Fingerprint,
                   .body = net::encode(question),
                   .on_reply = [&](const net::Reply& reply) { gone = gone || reply.error; },
                   .on_silence =
                       [this, member = members[i].id](const auto&) {
                         silent_.insert(member);
                         return false;
                       },
                   .abandoned = &gone});
  }
  if (!requests.wait(kAnswerLimit, deadline) || gone) return {};
  return first;
}

void NameConflicts::check_name(const record::MemberT& newcomer, const Deadline& deadline) {
  registry::Directory& directory = *volume_->directory;
  const auto read = [&](registry::Range range) {
    return std::move(directory.transact({.reads = {std::move(range)}}, deadline).ranges.front());
  };
  const record::CompletedT completed = completed_in(read({record_keys::completed(*name_), false}));
  const bool same_run = completed.run == newcomer.run;
  if (completed.revision == 0 || (options_->replace && !same_run)) return;

  // So the ranks of a named run that restarts do not each read the states of all before them.
  const registry::Range manifests{.key = record_keys::manifests(*name_, completed.run),
                                  .count_only = true,
                                  .upper_bound = true};
  if (same_run && std::cmp_less(read(manifests).count, newcomer.world_size)) return;

  // The newest member of each rank.
  std::map<std::int64_t, record::MemberT> ranks;
  for (const registry::Record& record :
       read({record_keys::states(*name_, completed.run)}).records) {
    const auto member = net::decode<record::MemberT>(record.value);
    if (member.since == 0 || is_superseded(completed, member)) continue;
    if (member.since > ranks[member.rank].since) ranks[member.rank] = member;
  }
  if (ranks.empty() || std::ssize(ranks) < ranks.begin()->second.world_size) return;
  std::vector<record::MemberT> members;
  members.reserve(ranks.size());
  for (const auto& [rank, member] : ranks) members.push_back(member);
  const auto holder = find_alive(members, deadline);
  if (!holder) return;

  std::string run = format_id(completed.run);
  for (const auto& record : read({record_keys::run_size(*name_, completed.run), false}).records) {
    run = fmt::format("'{}'", net::decode<record::RunSizeT>(record.value).name);
  }
  invalid(
      "cannot share '{}': the run {} holds that name, and all its ranks are alive ({}). Use "
      "another name, or take this one over with replace=True or --replace{}",
      *name_, run, *holder, same_run ? " and another run" : "");
}

void NameConflicts::check_rank(const record::MemberT& claimant, const Deadline& deadline) {
  if (options_->replace) return;
  if (const auto holder = find_alive({&claimant, 1}, deadline)) {
    invalid(
        "cannot share '{}': another job is starting under that name ({}), and the ranks of the "
        "two could mix. Use another name, or give each job a run of its own",
        *name_, *holder);
  }
}

}  // namespace shardwire::engine
