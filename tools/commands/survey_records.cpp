#include <algorithm>

#include "tools/cli/record.hpp"
#include "tools/commands/survey_output.hpp"

namespace shardwire::tools {
namespace {

void print_key(const KeyInfo& info) {
  std::vector<Record> shards;
  for (const ShardInfo& shard : info.shards) {
    shards.emplace_back()
        .add("volume", shard.volume)
        .add("slice", shard.slice)
        .add("local_shape", shard.local_shape);
  }
  Record::of_type("key")
      .add("key", info.key)
      .add("kind", info.kind == ValueKind::Bytes ? "bytes" : "tensor")
      .add("dtype", to_string(info.dtype))
      .add("shape", info.shape)
      .add("version", info.version)
      .add("readable", info.missing.empty())
      .add("missing", info.missing)
      .add("shards", shards)
      .print();
}

void print_run(const ModelInfo& model, const RunInfo& run) {
  std::vector<Record> ranks;
  for (const RankInfo& rank : run.ranks) {
    ranks.emplace_back()
        .add("rank", rank.rank)
        .add("volume", rank.volume)
        .add("versions", rank.versions);
  }
  Record::of_type("run")
      .add("model", model.name)
      .add("id", run.id)
      .add("name", run.name)
      .add("state", to_string(run.state))
      .add("world_size", run.world_size)
      .add("keys", run.keys)
      .add("bytes", run.bytes)
      .add("absent_ranks", run.absent_ranks)
      .add("ranks", ranks)
      .print();
  for (const VersionInfo& version : run.versions) {
    Record::of_type("version")
        .add("model", model.name)
        .add("run", run.id)
        .add("version", version.version)
        .add("complete", version.complete())
        .add("missing_ranks", version.missing_ranks)
        .add("passed_ranks", version.passed_ranks)
        .print();
  }
}

/// A key that was put has no model and no run.
void print_gaps(const std::vector<Gap>& gaps, std::string_view model, std::string_view run) {
  for (const Gap& gap : gaps) {
    std::vector<Record> regions;
    for (const Slice& region : gap.regions) {
      regions.emplace_back().add("offsets", region.offsets).add("shape", region.shape);
    }
    Record::of_type("gap")
        .add("model", model)
        .add("run", run)
        .add("key", gap.key)
        .add("version", gap.version)
        .add("shape", gap.shape)
        .add("regions", regions)
        .add("conflict", gap.conflict)
        .print();
  }
}

void print_reader(const ReaderInfo& reader) {
  Record::of_type("reader")
      .add("model", reader.model)
      .add("id", reader.id)
      .add("connected", reader.connected)
      .add("client", reader.client)
      .add("host", reader.host)
      .add("pid", reader.pid)
      .add("version", reader.version)
      .add("run", reader.run)
      .add("reshares_at", reader.reshares_at)
      .add("offers", reader.offers)
      .print();
}

void print_volume(const VolumeInfo& volume) {
  Record::of_type("volume")
      .add("id", volume.id)
      .add("address", volume.address)
      .add("host", volume.host)
      .add("pid", volume.pid)
      .add("shards", volume.shards)
      .add("bytes", volume.bytes)
      .print();
}

}  // namespace

void print_records(const Survey& survey, const Sections& sections) {
  for (const ModelInfo& model : survey.models) {
    for (const RunInfo& run : model.runs) {
      if (sections.contains(Section::Models)) print_run(model, run);
      if (!sections.contains(Section::Missing)) continue;
      for (const VersionInfo& version : run.versions) print_gaps(version.gaps, model.name, run.id);
    }
  }
  if (sections.contains(Section::Missing)) print_gaps(survey.incomplete_puts, "", "");
  if (sections.contains(Section::Readers)) std::ranges::for_each(survey.readers, print_reader);
  if (sections.contains(Section::Volumes)) std::ranges::for_each(survey.volumes, print_volume);
  if (sections.contains(Section::Keys)) std::ranges::for_each(survey.keys, print_key);
}

}  // namespace shardwire::tools
