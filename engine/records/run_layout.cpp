#include "engine/records/run_layout.hpp"

#include <algorithm>
#include <utility>

namespace shardwire::engine {

bool RunLayout::is_of(const std::vector<Member>& members) const {
  return std::ranges::equal(members, members_, [](const Member& left, const Member& right) {
    return left.state->id == right.state->id && left.manifest->id == right.manifest->id;
  });
}

void RunLayout::add_to_family(std::size_t member, Family& family) const {
  const Manifest& manifest = *members_[member].manifest;
  if (family.members.empty()) {
    family.first = &manifest;
    family.holds_nothing.assign(manifest.form_list->form_count, true);
  }
  family.members.push_back(member);
  for (std::size_t number = 0; number < family.holds_nothing.size(); ++number) {
    const Form& form = manifest.forms[number];
    if (!form.is_empty() || form.type != family.first->forms[number].type) {
      family.holds_nothing[number] = false;
    }
  }
}

const RunLayout::Index& RunLayout::index() const {
  std::call_once(indexed_, [this] {
    std::map<std::pair<const KeyList*, const FormList*>, std::size_t> numbers;
    std::vector<const KeyList*> key_lists;
    for (std::size_t member = 0; member < members_.size(); ++member) {
      const Manifest& manifest = *members_[member].manifest;
      const auto [number, added] =
          numbers.try_emplace({manifest.keys.get(), manifest.form_list.get()}, numbers.size());
      if (added) {
        index_.families.emplace_back();
        auto& alike = index_.families_by_keys[manifest.keys.get()];
        if (alike.empty()) key_lists.push_back(manifest.keys.get());
        alike.push_back(number->second);
      }
      add_to_family(member, index_.families[number->second]);
    }
    for (const KeyList* list : key_lists) {
      const std::vector<std::size_t>* families = &index_.families_by_keys.at(list);
      index_.occurrences.reserve(list->keys.size());
      for (std::uint32_t entry = 0; entry < list->keys.size(); ++entry) {
        std::vector<Occurrence>& known = index_.occurrences[list->keys[entry]];
        if (known.empty() || known.back().families != families) known.push_back({families, entry});
        ++known.back().count;
      }
    }
  });
  return index_;
}

bool RunLayout::has(std::string_view key) const {
  return index().occurrences.contains(key);
}

std::vector<std::string> RunLayout::keys() const {
  std::vector<std::string> keys;
  if (index().families_by_keys.size() == 1) {
    keys = members_.front().manifest->keys->keys;
    keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
    return keys;
  }
  for (const auto& [key, occurrences] : index().occurrences) keys.emplace_back(key);
  std::ranges::sort(keys);
  return keys;
}

std::vector<const Manifest*> RunLayout::distinct_manifests() const {
  std::vector<const Manifest*> manifests;
  for (const Family& family : index().families) manifests.push_back(family.first);
  return manifests;
}

Located RunLayout::find(std::string_view key, EmptyShards empty) const {
  const auto found = index().occurrences.find(key);
  if (found == index_.occurrences.end()) return {};
  Located located;
  std::vector<Holding> holdings;
  const TensorType* type = nullptr;
  bool is_only_for_listing = false;
  for (const auto& [families, first, count] : found->second) {
    const auto column = static_cast<std::uint32_t>(located.first_entries.size());
    for (const std::size_t number : *families) {
      const Family& family = index_.families[number];
      for (std::uint32_t ordinal = 0; ordinal < count; ++ordinal) {
        const std::uint32_t form = family.first->form_list->forms[first + ordinal];
        if (type == nullptr) {
          type = &family.first->forms[form].type;
        } else if (family.holds_nothing[form] && family.first->forms[form].type == *type) {
          if (empty == EmptyShards::Any) continue;
          is_only_for_listing = true;
        }
        holdings.push_back({number, column, ordinal, form});
      }
    }
    // Keys with one sharding must have the same columns, so none goes unused.
    if (!holdings.empty() && holdings.back().column == column)
      located.first_entries.push_back(first);
  }
  if (is_only_for_listing) {
    located.sharding = sharding_of(holdings);
    return located;
  }
  const std::lock_guard lock(mutex_);
  const auto known = shardings_.try_emplace(std::move(holdings)).first;
  if (!known->second) known->second = sharding_of(known->first);
  located.sharding = known->second;
  return located;
}

std::shared_ptr<const Sharding> RunLayout::sharding_of(const std::vector<Holding>& holdings) const {
  std::vector<std::pair<std::size_t, const Holding*>> by_member;
  for (const Holding& holding : holdings) {
    for (const std::size_t member : index_.families[holding.family].members) {
      by_member.emplace_back(member, &holding);
    }
  }
  std::ranges::sort(by_member);
  std::vector<ShardLocation> locations;
  locations.reserve(by_member.size());
  for (const auto& [member, holding] : by_member) {
    const auto& [state, manifest] = members_[member];
    locations.push_back({manifest, &manifest->forms[holding->form], state->id, state->rank,
                         holding->column, holding->ordinal});
  }
  return std::make_shared<const Sharding>(std::move(locations));
}

}  // namespace shardwire::engine
