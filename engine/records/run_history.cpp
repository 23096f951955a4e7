#include "engine/records/run_history.hpp"

#include <algorithm>

#include "engine/records/record_keys.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

constexpr std::size_t kSupersededRunsListed = 16;

std::uint64_t superseded_at(const record::CompletedT& completed, RunId run) {
  const auto listed = std::ranges::find(completed.superseded, run, &record::Superseded::run);
  return listed != completed.superseded.end() ? listed->revision() : completed.all_superseded_at;
}

void supersede(record::CompletedT& completed, RunId run, std::uint64_t revision) {
  std::erase_if(completed.superseded, [&](const auto& listed) { return listed.run() == run; });
  completed.superseded.emplace_back(run, revision);
}

/// False if `completed` knows it already, or rules it out.
bool merge_completion(record::CompletedT& completed, const Completion& news) {
  if (news.began_at <= superseded_at(completed, news.run)) return false;
  if (news.completed_at <= completed.revision) {
    if (news.run == completed.run) return false;
    supersede(completed, news.run, completed.revision);
    return true;
  }
  if (completed.revision != 0 && news.run != completed.run) {
    // Ranks that came after its completion may be of a new start, which can still complete.
    supersede(completed, completed.run, completed.revision);
    auto& list = completed.superseded;
    while (list.size() > kSupersededRunsListed && list.front().revision() < news.began_at) {
      completed.all_superseded_at = list.front().revision();
      list.erase(list.begin());
    }
  }
  completed.run = news.run;
  completed.revision = news.completed_at;
  return true;
}

}  // namespace

record::CompletedT completed_in(const registry::RangeResult& read) {
  if (read.records.empty()) return {};
  return net::decode<record::CompletedT>(read.records.front().value);
}

bool is_superseded(const record::CompletedT& completed, const record::MemberT& member) {
  return member.since <= superseded_at(completed, member.run);
}

void record_completed_run(registry::Directory& directory, const std::string& name,
                          const Completion& completion, registry::RangeResult last,
                          const Deadline& deadline) {
  const std::string key = record_keys::completed(name);
  for (auto completed = completed_in(last); merge_completion(completed, completion);
       completed = completed_in(last)) {
    // Dated by the completion and not by this write, so that a later run's record wins when it is
    // restored to a registry that had forgotten it.
    const std::uint64_t date =
        std::max(completed.revision, last.records.empty() ? 0 : last.records.front().revision + 1);
    const registry::Record record{key, net::encode(completed), true,
                                  registry::Keeper::WriterAndReaders, date};
    const registry::Transaction swap{
        .conditions = {{key, false, last.revision}}, .writes = {record}, .reads = {{key, false}}};
    last = directory.transact(swap, deadline).ranges.front();
  }
}

}  // namespace shardwire::engine
