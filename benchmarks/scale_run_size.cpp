#include <deque>

#include "benchmarks/scale.hpp"
#include "core/random.hpp"
#include "engine/memory/binding.hpp"
#include "engine/read/read_plan.hpp"
#include "engine/read/replicas.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/volume/membership.hpp"
#include "shardwire/registry.hpp"
#include "tools/synthetic/cluster.hpp"

namespace shardwire::tools {
namespace {

using namespace engine;  // NOLINT(google-build-using-namespace)

/// The records that a rank of FSDP would write, though it has no memory and serves nothing.
StoredManifest announce(const std::shared_ptr<registry::Directory>& directory, Manifest manifest,
                        std::int64_t rank, std::int64_t world_size) {
  const auto mesh = layout::MeshLayout::parse(fmt::format("{}:S(0)", world_size));
  for (Form& form : manifest.forms) {
    form.shard.selection = layout::select(mesh.slice(rank, 2), form.type.shape);
  }
  manifest.id = ManifestId{random_id()};
  manifest.owner = {VolumeId{random_id()}, "127.0.0.1:1"};
  StoredManifest stored(directory, manifest);
  record::MemberT state{.id = MemberId{random_id()},
                        .run = RunId{1},
                        .rank = rank,
                        .world_size = world_size,
                        .latest = 1,
                        .offered = {1}};
  const Deadline deadline(kDefaultTimeout);
  state.since =
      directory
          ->transact(
              {.writes = {{record_keys::manifest("model", state.run, state.id), stored.value}}},
              deadline)
          .revision;
  directory->transact({.writes = {state_record("model", state)}}, deadline);
  return stored;
}

/// One rank holds it all, with a region for each tensor.
Manifest whole_manifest(const Model& model) {
  std::map<std::string_view, Form> forms;
  for (const auto& [name, dtype, shape] : model) {
    forms[name] = {.type = {.dtype = dtype, .shape = shape},
                   .shard = {layout::select(Whole{}, shape), 0, {shape[1] * 2, 2}}};
  }
  std::vector<Manifest::Shard> shards;
  std::vector<Place> places;
  for (const auto& [key, form] : forms) {
    shards.push_back({key, &form});
    places.push_back({shards.size()});
  }
  Manifest manifest;
  manifest.fill(shards, places);
  return manifest;
}

Record plan_for(std::int64_t world_size) {
  const Model model = expert_model(1024, 16);
  const ClientOptions options{.transport = {.transports = {"tcp"}, .token = make_private_token()}};
  const Registry registry({.token = options.transport.token});
  const ReadContext trainers(registry.address(), options);
  const Manifest whole = whole_manifest(model);
  std::deque<StoredManifest> announced;
  for (std::int64_t rank = 0; rank < world_size; ++rank) {
    announced.push_back(announce(trainers.directory, whole, rank, world_size));
  }
  std::vector<Part> wanted = shard_model(model, layout::MeshLayout::parse("8:S(1)"), 0);
  allocate_parts(wanted);
  std::vector<Request> requests;
  requests.reserve(wanted.size());
  for (const Part& part : wanted) requests.push_back({part.key, part.slice, part.tensor});

  const Deadline deadline(kDefaultTimeout);
  const std::uint64_t sent_before = registry.counters().at("reply_bytes");
  const PeakMemory memory;
  const auto start = Clock::now();
  ReadContext worker(registry.address(), options);
  const ShareViewPtr view = worker.catalog.find_share("model", deadline);
  std::vector<Located> located;
  for (const Request& request : requests) {
    located.emplace_back(view->run().locate(request.key, RunLayout::EmptyShards::Any)).require();
  }
  ReadPlan plan(worker, std::make_shared<Destinations>(worker.data_path, requests, located),
                located, deadline);
  const Replicas replicas(located);
  Record record;
  record.add("trainers", world_size)
      .add("registry_bytes", registry.counters().at("reply_bytes") - sent_before)
      .add("plan_seconds", Seconds(Clock::now() - start).count())
      .add("plan_bytes", memory.bytes());

  // What a pull goes on to do, once each source has said where its shards lie.
  const net::Reply places{.message = {net::encode(wire::PlacesT{
                              .known = true, .places = encode_places(whole.places)})}};
  std::size_t copies = 0;
  for (std::size_t source = 0; source < plan.sources().size(); ++source) {
    worker.places.accept(plan.sources()[source].manifests.front(), places);
    copies += plan.batch(source, 0).list().items.size();
  }
  return record.add("copies", copies)
      .add("listed_seconds", Seconds(Clock::now() - start).count())
      .add("listed_bytes", memory.bytes());
}

}  // namespace

Record measure_run_size() {
  return Record().add("few", plan_for(103)).add("many", plan_for(1024));
}

}  // namespace shardwire::tools
