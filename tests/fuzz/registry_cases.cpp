#include <algorithm>
#include <array>

#include "core/tensor/tensor.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/records/share_view.hpp"
#include "layout/copies.hpp"
#include "registry/codec.hpp"
#include "registry/store.hpp"
#include "registry/stored_generated.h"
#include "tests/fuzz/message_cases.hpp"
#include "tests/registry/decoding.hpp"

namespace shardwire::fuzz {
namespace {

/// Beyond this many, an input would only be slow.
constexpr std::int64_t kMostBoxesToPlan = 64;

constexpr auto kEncodeForRegistry = [](const auto& message) { return registry::encode(message); };

void try_transaction(std::string_view input) {
  auto transaction = round_tripped(input, registry::decode_transaction, kEncodeForRegistry);
  if (!transaction) return;
  registry::Store store;
  registry::Store::Keys changed;
  registry::Transaction earlier{.writes = {{"a/0", {1}}, {"b", {2}, true}}};
  store.apply(earlier, 1, changed);
  const std::uint64_t before = store.read(earlier).revision;

  const bool changes = !transaction->writes.empty() || !transaction->erases.empty();
  const bool committed = store.apply(*transaction, 2, changed);
  const registry::Result result = store.read(*transaction);
  require(committed && changes ? result.revision > before : result.revision == before,
          "the revision rises with each change");
  require(registry::decode_result(encode(result)).ranges.size() == transaction->reads.size(),
          "each read is answered");
  store.forget(1);
  store.forget(2);
  const registry::Result left = store.read({.reads = {{}}});
  require(left.revision >= result.revision, "the revision never falls");
  require(std::ranges::all_of(left.ranges[0].records, &registry::Record::durable),
          "only durable records outlive their writers");
}

void try_result(std::string_view input) {
  round_tripped(input, registry::decode_result, kEncodeForRegistry);
}

bool is_quick_to_plan(const layout::Selection& selection) {
  std::int64_t boxes = 1;
  for (const auto& runs : selection.intervals) boxes *= std::ssize(runs);
  return boxes <= kMostBoxesToPlan;
}

/// Plans `wanted` from a shard of that form, into a dense tensor.
void check_plan(const engine::Form& form, const layout::Selection& wanted) {
  const auto unit = static_cast<std::int64_t>(element_size(form.type.dtype));
  const Shape shape = layout::local_shape(wanted);
  const layout::Source source{&form.shard};
  auto plan = accepted([&] {
    return layout::Planner().plan(form.type.shape, unit, {wanted, 0, dense_strides(shape, unit)},
                                  {&source, 1});
  });
  if (!plan) return;
  const std::int64_t size = count_bytes(shape, form.type.dtype);
  std::int64_t planned = 0;
  for (layout::PlannedCopy& piece : *plan) {
    piece.copy.source_offset += INT64_MAX / 4;
    layout::check_bounds(piece.copy, layout::Side::Source, INT64_MAX / 2);
    layout::check_bounds(piece.copy, layout::Side::Destination, size);
    planned += layout::total_bytes(piece.copy);
  }
  require(planned == size, "a plan fills its destination");
}

engine::Manifest rows_of_weight(std::int64_t first) {
  const Shape shape = {8, 8};
  const engine::Form form{.type = {ValueKind::Tensor, DType::BFloat16, shape},
                          .shard = {layout::select(Slice{{first, 0}, {4, 8}}, shape), 0, {16, 2}}};
  engine::Manifest manifest;
  manifest.fill(std::array{engine::Manifest::Shard{"weight", &form}}, {{1, 0}});
  return manifest;
}

/// Lists a share in which rank 0 is sound, and rank 1 and the completed run are as given.
void check_share(const record::MemberT& member, const Bytes& manifest,
                 const record::CompletedT& completed) {
  namespace record_keys = engine::record_keys;
  const record::MemberT sound{.id = MemberId{1},
                              .run = member.run,
                              .world_size = 2,
                              .since = 5,
                              .latest = 17,
                              .offered = {17}};
  const registry::RangeResult range{
      .records = {{record_keys::completed("m"), net::encode(completed)},
                  {record_keys::manifest("m", member.run, sound.id), encode(rows_of_weight(0))},
                  {record_keys::state("m", member.run, sound.id), net::encode(sound)},
                  {record_keys::manifest("m", member.run, member.id), manifest},
                  {record_keys::state("m", member.run, member.id), net::encode(member)}},
      .count = 5};
  const auto view = engine::ShareView("m").updated({}, range, [](auto values) {
    std::vector<engine::ManifestPtr> manifests;
    for (const ByteSpan value : values) {
      manifests.push_back(std::make_shared<engine::Manifest>(engine::decode_manifest(value)));
    }
    return manifests;
  });
  if (!view) return;
  for (const std::string& key : view->run().keys()) {
    const engine::Located located = view->run().locate(key, engine::RunLayout::EmptyShards::Any);
    require(describe(key, located).missing.empty() == !located.problem, "a key says what it lacks");
  }
}

record::MemberT second_rank() {
  return {.id = MemberId{2},
          .run = RunId{3},
          .rank = 1,
          .world_size = 2,
          .since = 6,
          .latest = 17,
          .offered = {17}};
}

void try_manifest(std::string_view input) {
  const auto manifest = round_tripped(
      input, [](ByteSpan bytes) { return engine::decode_manifest(bytes); },
      [](const auto& message) { return engine::encode(message); });
  if (!manifest) return;
  for (const engine::Form& form : manifest->forms) {
    require(form.type.kind <= ValueKind::Bytes &&
                form.properties.memory_format <= MemoryFormat::Preserve,
            "a form's kind and format have names");
    if (!is_quick_to_plan(form.shard.selection)) return;
    check_plan(form, form.shard.selection);
  }
  check_share(second_rank(), body_of(input), {});
}

void try_member(std::string_view input) {
  const auto member = unpacked<record::MemberT>(input);
  if (member) check_share(*member, encode(rows_of_weight(4)), {.run = member->run, .revision = 5});
}

void try_completed(std::string_view input) {
  const auto completed = unpacked<record::CompletedT>(input);
  if (completed) check_share(second_rank(), encode(rows_of_weight(4)), *completed);
}

void try_places(std::string_view input) {
  const auto reply = unpacked<wire::PlacesT>(input);
  if (!reply) return;
  const auto places = accepted([&] { return decode_places(reply->places, rows_of_weight(0)); });
  require(!places || places->size() == 1, "each entry has one place");
}

/// As an owner goes about it, up to reading its memory.
template <class Request>
void try_digest_request(std::string_view input) {
  const auto request = unpacked<Request>(input);
  if (!request) return;
  const engine::Form form = rows_of_weight(0).form(0);
  for (const auto& part : request->parts) {
    const auto wanted = accepted([&] {
      layout::Selection selection = engine::unflatten(part->selection, false);
      layout::validate(selection, form.type.shape);
      return selection;
    });
    if (wanted) check_plan(form, *wanted);
  }
}

}  // namespace

Cases registry_cases() {
  return {{"wire.Transaction", try_transaction},
          {"wire.TransactionResult", try_result},
          {"wire.DigestRequest", try_digest_request<wire::DigestRequestT>},
          {"wire.FingerprintRequest", try_digest_request<wire::FingerprintRequestT>},
          {"wire.Confirm", try_unpacking<wire::ConfirmT>},
          {"wire.Digests", try_unpacking<wire::DigestsT>},
          {"wire.LeaseKeys", try_unpacking<wire::LeaseKeysT>},
          {"wire.LeaseShare", try_unpacking<wire::LeaseShareT>},
          {"wire.LeaseState", try_unpacking<wire::LeaseStateT>},
          {"wire.Places", try_places},
          {"wire.PlacesRequest", try_unpacking<wire::PlacesRequestT>},
          {"wire.Release", try_unpacking<wire::ReleaseT>},
          {"wire.Withdraw", try_unpacking<wire::WithdrawT>},
          {"record.Manifest", try_manifest},
          {"record.Member", try_member},
          {"record.Completed", try_completed},
          {"record.Process", try_unpacking<record::ProcessT>},
          {"record.Pulled", try_unpacking<record::PulledT>},
          {"record.Relay", try_unpacking<record::RelayT>},
          {"record.RunSize", try_unpacking<record::RunSizeT>},
          {"stored.Epoch", try_unpacking<stored::EpochT>},
          {"stored.Record", try_unpacking<stored::RecordT>}};
}

}  // namespace shardwire::fuzz
