#include "engine/records/manifest_store.hpp"

#include <set>
#include <utility>

namespace shardwire::engine {
namespace {

/// A list up to this long stays in its manifest, which spares the reader a request.
constexpr std::size_t kLongestInlineList = 512;

template <class List, class Known>
std::shared_ptr<const List> find_list(const EncodedList& list, Known& known,
                                      const std::map<std::string, Bytes>& fetched) {
  std::weak_ptr<const List>& entry = known[{list.digest, list.bytes}];
  if (auto kept = entry.lock()) return kept;
  if (!list.digest.empty() && !fetched.contains(list.digest)) return nullptr;
  auto decoded = std::make_shared<const List>(
      List::decode(list.digest.empty() ? list.bytes : fetched.at(list.digest)));
  entry = decoded;
  return decoded;
}

}  // namespace

StoredManifest::StoredManifest(const std::shared_ptr<registry::Directory>& directory,
                               const Manifest& manifest) {
  EncodedLists encoded{{manifest.keys->encode()}, {manifest.form_list->encode()}};
  for (EncodedList* list : {&encoded.keys, &encoded.forms}) {
    if (list->bytes.size() <= kLongestInlineList) continue;
    lists.push_back(std::make_unique<registry::SharedValue>(directory, list->bytes));
    *list = {.digest = registry::digest_of(list->bytes)};
  }
  value = encode(manifest, encoded, WithPlaces::No);
}

std::vector<ManifestPtr> ManifestReader::read(std::span<const ByteSpan> values,
                                              const Deadline& deadline) {
  if (values.empty()) return {};
  std::vector<EncodedLists> lists;
  lists.reserve(values.size());
  for (const ByteSpan value : values) lists.push_back(lists_in(value));

  std::set<std::string> unknown;
  std::vector<std::shared_ptr<const void>> kept;
  const auto note = [&](const EncodedList& list, auto& known) {
    if (list.digest.empty()) return;
    if (!kept.emplace_back(known[{list.digest, list.bytes}].lock())) unknown.insert(list.digest);
  };
  std::unique_lock lock(mutex_);
  std::erase_if(key_lists_, [](const auto& entry) { return entry.second.expired(); });
  std::erase_if(form_lists_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [keys, forms] : lists) {
    note(keys, key_lists_);
    note(forms, form_lists_);
  }
  lock.unlock();
  std::map<std::string, Bytes> fetched;
  if (!unknown.empty()) fetched = registry::read_shared_values(*directory_, unknown, deadline);

  std::vector<ManifestPtr> manifests(values.size());
  lock.lock();
  for (std::size_t i = 0; i < values.size(); ++i) {
    auto keys = find_list<KeyList>(lists[i].keys, key_lists_, fetched);
    auto forms = find_list<FormList>(lists[i].forms, form_lists_, fetched);
    if (!keys || !forms) continue;
    manifests[i] =
        std::make_shared<Manifest>(decode_manifest(values[i], std::move(keys), std::move(forms)));
  }
  return manifests;
}

}  // namespace shardwire::engine
