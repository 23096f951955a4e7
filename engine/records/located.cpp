#include "engine/records/located.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/fail.hpp"
#include "core/tensor/tensor.hpp"
#include "layout/planning/coverage.hpp"

namespace shardwire::engine {
namespace {

/// A whole tensor without a version takes the number of the newest before it. Its volume could not
/// know of those whose volumes were away, so each reader makes up for that.
void inherit_numbers(std::vector<ManifestPtr>& puts) {
  for (ManifestPtr& put : puts) {
    if (put->version.serial == 0 || put->version.number == puts.front()->version.number) continue;
    std::vector<ManifestPtr> earlier = puts;
    std::erase_if(earlier, [&](const ManifestPtr& other) { return other->put_at >= put->put_at; });
    const Located replaced = locate_put(put->key(0), earlier);
    if (replaced.problem || replaced.version <= put->version.number) continue;
    const auto renumbered = std::make_shared<Manifest>(*put);
    renumbered->version.number = replaced.version;
    put = renumbered;
  }
}

}  // namespace

void Located::require() const {
  if (problem) throw Error(*problem);
}

Sharding::Sharding(std::vector<ShardLocation> all) : locations(std::move(all)) {
  if (locations.empty()) return;
  const TensorType& type = locations.front().form->type;
  std::vector<const layout::Selection*> shards;
  double held = 0;
  for (const ShardLocation& location : locations) {
    if (location.form->type != type) {
      odd_one = &location;
      return;
    }
    held +=
        static_cast<double>(layout::count_selected(*shards.emplace_back(&location.selection())));
  }
  gaps = layout::find_gaps(type.shape, shards);
  index = layout::ShardIndex(type.shape, shards);
  if (held > 0) {
    copies = std::llround(std::ceil(held / static_cast<double>(count_elements(type.shape))));
  }
}

std::span<const ShardLocation> Located::locations() const {
  if (!sharding) return {};
  return sharding->locations;
}

Located check_located(const std::string& key, Located located, std::uint64_t version) {
  located.version = version;
  if (!located.sharding) {
    located.problem = make_error(ErrorCode::KeyNotFound, "there is no key '{}'", key);
  } else if (const ShardLocation* odd = located.sharding->odd_one) {
    located.problem = make_error(
        ErrorCode::InvalidArgument, "the shards of '{}' disagree: {} at {}, but {} at {}", key,
        to_string(located.first().type), located.locations().front().manifest->owner.address,
        to_string(odd->form->type), odd->manifest->owner.address);
  } else if (const auto& gaps = located.sharding->gaps; !gaps.empty()) {
    located.problem =
        make_error(ErrorCode::Incomplete, "'{}' is incomplete at version {}: no shard holds {}",
                   key, version, layout::describe_gaps(gaps, located.first().type.shape));
  }
  return located;
}

Located locate(const std::string& key, std::vector<ShardLocation> locations,
               std::uint64_t version) {
  if (locations.empty()) return check_located(key, {}, version);
  return check_located(key, {std::make_shared<const Sharding>(std::move(locations)), {0}}, version);
}

std::vector<ManifestPtr> read_puts(std::span<const registry::Record> records) {
  std::vector<ManifestPtr> puts;
  for (const registry::Record& record : records) {
    puts.push_back(std::make_shared<Manifest>(decode_manifest(record.value)));
    if (puts.back()->places.size() != 1) invalid("the record of a put must hold one shard");
  }
  const auto sort = [&] { std::ranges::stable_sort(puts, std::greater{}, &Manifest::version); };
  sort();
  inherit_numbers(puts);
  sort();
  return puts;
}

std::vector<ShardLocation> take_newest(std::span<const ManifestPtr>& puts) {
  const PutVersion version = puts.front()->version;
  std::vector<ShardLocation> locations;
  for (; !puts.empty() && puts.front()->version == version; puts = puts.subspan(1)) {
    locations.push_back({puts.front(), &puts.front()->form(0)});
  }
  return locations;
}

Located locate_put(const std::string& key, const std::vector<ManifestPtr>& puts) {
  Located newest = locate(key, {}, 0);
  for (std::span rest(puts); !rest.empty();) {
    const std::uint64_t version = rest.front()->version.number;
    Located located = locate(key, take_newest(rest), version);
    if (!located.problem) return located;
    if (!newest.sharding) newest = std::move(located);
  }
  return newest;
}

KeyInfo describe(const std::string& key, const Located& located) {
  const Form& first = located.first();
  KeyInfo info{.key = key,
               .kind = first.type.kind,
               .dtype = first.type.dtype,
               .shape = first.type.shape,
               .properties = first.properties,
               .version = located.version,
               .missing = located.problem ? located.problem->what() : ""};
  for (const ShardLocation& location : located.locations()) {
    const layout::Selection& selection = location.selection();
    info.shards.push_back({location.manifest->owner.address, layout::to_string(selection),
                           layout::local_shape(selection)});
  }
  return info;
}

}  // namespace shardwire::engine
