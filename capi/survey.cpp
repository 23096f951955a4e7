// Listings and surveys, for C.

#include "capi/handles.hpp"
#include "capi/options.hpp"
#include "capi/parts.hpp"
#include "capi/slices.hpp"

namespace shardwire::capi {
namespace {

shardwire_shard_info shard_to_c(const ShardInfo& shard, Arena&) {
  return {.volume = shard.volume.c_str(),
          .slice = shard.slice.c_str(),
          .dims = shard.local_shape.size(),
          .local_shape = shard.local_shape.data()};
}

shardwire_listed_key key_to_c(const KeyInfo& info, Arena& arena) {
  return {.key = info.key.c_str(),
          .dtype = arena.text(to_string(info.dtype)),
          .dims = info.shape.size(),
          .shape = info.shape.data(),
          .version = info.version,
          .shards = arena.list(info.shards, shard_to_c),
          .shard_count = info.shards.size(),
          .missing = info.missing.c_str(),
          .memory_format = kMemoryFormats.at(static_cast<int>(info.properties.memory_format)),
          .requires_grad = info.properties.requires_grad,
          .pinned = info.properties.pinned,
          .is_bytes = info.kind == ValueKind::Bytes};
}

shardwire_gap gap_to_c(const Gap& gap, Arena& arena) {
  return {.key = gap.key.c_str(),
          .version = gap.version,
          .dims = gap.shape.size(),
          .shape = gap.shape.data(),
          .regions = arena.list(gap.regions, box_to_c),
          .region_count = gap.regions.size(),
          .conflict = gap.conflict.c_str()};
}

shardwire_version_info version_to_c(const VersionInfo& info, Arena& arena) {
  return {.version = info.version,
          .missing_ranks = info.missing_ranks.data(),
          .missing_rank_count = info.missing_ranks.size(),
          .passed_ranks = info.passed_ranks.data(),
          .passed_rank_count = info.passed_ranks.size(),
          .gaps = arena.list(info.gaps, gap_to_c),
          .gap_count = info.gaps.size(),
          .complete = info.complete()};
}

shardwire_rank_info rank_to_c(const RankInfo& info, Arena&) {
  return {.rank = info.rank,
          .volume = info.volume.c_str(),
          .versions = info.versions.data(),
          .version_count = info.versions.size()};
}

shardwire_run_info run_to_c(const RunInfo& run, Arena& arena) {
  return {.id = run.id.c_str(),
          .name = run.name.c_str(),
          .state = arena.text(to_string(run.state)),
          .world_size = run.world_size,
          .keys = run.keys,
          .bytes = run.bytes,
          .ranks = arena.list(run.ranks, rank_to_c),
          .rank_count = run.ranks.size(),
          .absent_ranks = run.absent_ranks.data(),
          .absent_rank_count = run.absent_ranks.size(),
          .versions = arena.list(run.versions, version_to_c),
          .version_count = run.versions.size()};
}

shardwire_model_info model_to_c(const ModelInfo& model, Arena& arena) {
  return {.name = model.name.c_str(),
          .runs = arena.list(model.runs, run_to_c),
          .run_count = model.runs.size()};
}

shardwire_volume_info volume_to_c(const VolumeInfo& volume, Arena&) {
  return {.id = volume.id.c_str(),
          .address = volume.address.c_str(),
          .host = volume.host.c_str(),
          .pid = volume.pid,
          .shards = volume.shards,
          .bytes = volume.bytes};
}

shardwire_reader_info reader_to_c(const ReaderInfo& reader, Arena&) {
  return {.id = reader.id.c_str(),
          .model = reader.model.c_str(),
          .client = reader.client.c_str(),
          .host = reader.host.c_str(),
          .pid = reader.pid,
          .version = reader.version ? &*reader.version : nullptr,
          .run = reader.run.c_str(),
          .reshares_at = reader.reshares_at.c_str(),
          .offers = reader.offers ? &*reader.offers : nullptr,
          .connected = reader.connected};
}

shardwire_survey survey_to_c(const Survey& survey, Arena& arena) {
  return {.models = arena.list(survey.models, model_to_c),
          .model_count = survey.models.size(),
          .volumes = arena.list(survey.volumes, volume_to_c),
          .volume_count = survey.volumes.size(),
          .readers = arena.list(survey.readers, reader_to_c),
          .reader_count = survey.readers.size(),
          .keys = arena.list(survey.keys, key_to_c),
          .key_count = survey.keys.size(),
          .incomplete_puts = arena.list(survey.incomplete_puts, gap_to_c),
          .incomplete_put_count = survey.incomplete_puts.size()};
}

}  // namespace

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_take_survey(shardwire_client* client, const char* prefix,
                                       const shardwire_call_options* options,
                                       const shardwire_survey** survey) {
  return guarded([&] {
    auto& result = required(survey, "survey");
    Client& reader = required(client, "client").object;
    const shardwire_call_options given = read_struct(options);
    const SurveyOptions chosen{!given.without_keys, timeout_of(given)};
    result = hand_over(reader.survey(optional_text(prefix), chosen), survey_to_c);
  });
}

shardwire_status shardwire_list(shardwire_client* client, const char* prefix,
                                const shardwire_call_options* options,
                                const shardwire_survey** survey) {
  return guarded([&] {
    auto& result = required(survey, "survey");
    Client& reader = required(client, "client").object;
    Survey listing;
    listing.keys = reader.list(optional_text(prefix), timeout_of(read_struct(options)));
    result = hand_over(std::move(listing), survey_to_c);
  });
}

void shardwire_survey_destroy(const shardwire_survey* survey) {
  take_back(survey);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
