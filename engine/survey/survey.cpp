#include "engine/survey/survey.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/text.hpp"
#include "engine/survey/completeness.hpp"
#include "engine/survey/listing.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

using record_keys::Table;

/// Adds up what each volume holds.
class Census {
 public:
  void count(const Manifest& manifest) {
    VolumeInfo& volume = volumes_[manifest.owner.id];
    volume.address = manifest.owner.address;
    volume.shards += manifest.size();
    std::vector<std::int64_t> bytes(manifest.forms.size());
    std::ranges::transform(manifest.forms, bytes.begin(), &Form::bytes);
    for (const std::uint32_t form : manifest.form_list->forms) volume.bytes += bytes[form];
  }

  /// Under a prefix, only those that hold something there.
  std::vector<VolumeInfo> volumes(const Listing& listing) && {
    for (const auto& [name, group] : listing.table(Table::Volumes)) {
      const auto process = net::decode<record::ProcessT>(group.records.front().value);
      if (!listing.prefix().empty() && !volumes_.contains(process.id)) continue;
      VolumeInfo& volume = volumes_[process.id];
      volume.address = process.address;
      volume.host = process.host;
      volume.pid = process.pid;
    }
    std::vector<VolumeInfo> all;
    for (auto& [id, volume] : volumes_) all.emplace_back(std::move(volume)).id = format_id(id);
    std::ranges::sort(all, {}, [](const VolumeInfo& volume) {
      return std::tie(volume.host, volume.pid, volume.address);
    });
    return all;
  }

 private:
  std::map<VolumeId, VolumeInfo> volumes_;
};

/// Calls `visit` with the share's name and the record, for each record of `table`.
template <class Visit>
void each_record(const Listing& listing, Table table, const Visit& visit) {
  for (const auto& [name, group] : listing.table(table)) {
    for (const registry::Record& record : group.records) visit(name, record);
  }
}

std::vector<ModelInfo> models_in(const Listing& listing, Census& census) {
  std::map<std::string, registry::Record> memberships;
  each_record(listing, Table::Memberships, [&](const std::string&, const registry::Record& record) {
    memberships.emplace(record.key, record);
  });
  std::vector<ModelInfo> models;
  for (const auto& [name, view] : listing.shares()) {
    if (view.empty()) continue;
    std::map<RunId, std::vector<Member>> runs;
    for (const Member& member : view.members()) {
      runs[member.state->run].push_back(member);
      if (member.manifest) census.count(*member.manifest);
    }
    ModelInfo model{name};
    for (auto& [id, members] : runs) {
      RunInfo& run = model.runs.emplace_back(describe_run(view, std::move(members)));
      if (const auto size = memberships.find(record_keys::run_size(name, id));
          size != memberships.end()) {
        run.name = net::decode<record::RunSizeT>(size->second.value).name;
      }
    }
    std::ranges::stable_sort(model.runs, {}, &RunInfo::state);
    models.push_back(std::move(model));
  }
  return models;
}

std::vector<ReaderInfo> readers_in(const Listing& listing) {
  using Identity = std::pair<std::string, std::string>;
  std::map<Identity, ReaderInfo> readers;
  std::map<Identity, std::uint64_t> pulled_at;
  each_record(listing, Table::Readers, [&](const std::string& name, const auto& record) {
    const auto process = net::decode<record::ProcessT>(record.value);
    readers[{name, record_keys::reader_in(record.key)}] = {.connected = true,
                                                           .client = format_id(process.id),
                                                           .host = process.host,
                                                           .pid = process.pid,
                                                           .reshares_at = process.address};
  });
  each_record(listing, Table::Pulls, [&](const std::string& name, const auto& record) {
    // It has a record for each run that it has pulled from.
    const Identity identity{name, record_keys::reader_in(record.key)};
    if (record.revision < pulled_at[identity]) return;
    pulled_at[identity] = record.revision;
    readers[identity].version = net::decode<record::PulledT>(record.value).version;
    readers[identity].run = record_keys::run_in_pull(record.key);
  });
  each_record(listing, Table::Relays, [&](const std::string& name, const auto& record) {
    const auto reader = readers.find({name, record_keys::reader_in(record.key)});
    if (reader == readers.end() || !record.key.starts_with(record_keys::relays(name))) return;
    reader->second.offers = net::decode<record::RelayT>(record.value).version;
  });

  std::vector<ReaderInfo> all;
  for (auto& [identity, reader] : readers) {
    std::tie(reader.model, reader.id) = identity;
    all.push_back(std::move(reader));
  }
  std::ranges::stable_sort(all, {}, [](const ReaderInfo& reader) {
    return std::tie(reader.model, reader.host, reader.pid);
  });
  return all;
}

}  // namespace

Survey survey(registry::Directory& directory, const std::string& prefix, bool with_keys,
              const Deadline& deadline) {
  const Listing listing(
      directory, prefix,
      {Table::Memberships, Table::Pulls, Table::Relays, Table::Readers, Table::Volumes}, deadline);
  Census census;
  Survey survey{.models = models_in(listing, census), .readers = readers_in(listing)};
  for (const auto& [key, group] : listing.table(Table::Puts)) {
    const std::vector<ManifestPtr> puts = read_puts(group.records);
    for (const ManifestPtr& put : puts) census.count(*put);
    std::ranges::move(gaps_of_puts(key, puts), std::back_inserter(survey.incomplete_puts));
  }
  survey.volumes = std::move(census).volumes(listing);
  if (with_keys) survey.keys = listing.keys();
  return survey;
}

}  // namespace shardwire::engine
