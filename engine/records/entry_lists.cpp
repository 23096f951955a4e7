#include "engine/records/entry_lists.hpp"

#include <algorithm>
#include <string_view>

#include "core/limits.hpp"
#include "core/varint.hpp"

namespace shardwire::engine {

// Each key: how much of the one before it starts with, the length of the rest, and the rest.
Bytes KeyList::encode() const {
  Bytes bytes;
  std::string_view last;
  for (const std::string& key : keys) {
    const auto rest = std::ranges::mismatch(key, last).in1;
    append_varint(bytes, rest - key.begin());
    append_varint(bytes, key.end() - rest);
    bytes.insert(bytes.end(), rest, key.end());
    last = key;
  }
  return bytes;
}

KeyList KeyList::decode(ByteSpan bytes) {
  KeyList list;
  for (std::string key; !bytes.empty();) {
    const std::uint64_t kept = take_varint(bytes);
    const std::uint64_t added = take_varint(bytes);
    if (kept > key.size() || added > bytes.size() || kept + added > kMaxKeyBytes) {
      invalid("a manifest's keys are damaged");
    }
    key.resize(kept);
    key.append(bytes.begin(), bytes.begin() + static_cast<std::ptrdiff_t>(added));
    bytes = bytes.subspan(added);
    if (!list.keys.empty() && key < list.keys.back()) invalid("a manifest's keys are out of order");
    list.keys.push_back(key);
  }
  return list;
}

std::uint32_t FormList::alias_of(std::uint32_t entry) const {
  const auto tie = std::ranges::lower_bound(ties, std::pair(entry, 0U));
  return tie != ties.end() && tie->first == entry ? tie->second : entry;
}

// Each entry: twice its form, plus 1 if the entry that it is tied to follows.
Bytes FormList::encode() const {
  Bytes bytes;
  for (std::uint32_t entry = 0; entry < forms.size(); ++entry) {
    const std::uint32_t first = alias_of(entry);
    append_varint(bytes, (2 * std::uint64_t{forms[entry]}) + (first != entry ? 1 : 0));
    if (first != entry) append_varint(bytes, first);
  }
  return bytes;
}

FormList FormList::decode(ByteSpan bytes) {
  FormList list;
  while (!bytes.empty()) {
    const std::uint64_t number = take_varint(bytes);
    const std::size_t entry = list.forms.size();
    const bool tied = number % 2 == 1;
    const std::uint64_t first = tied ? take_varint(bytes) : 0;
    // Forms are numbered as they first come.
    if (number / 2 > list.form_count || (tied && first >= entry)) {
      invalid("a manifest's entries are damaged");
    }
    if (tied) list.ties.emplace_back(entry, first);
    list.form_count = std::max(list.form_count, list.forms.emplace_back(number / 2) + 1);
  }
  return list;
}

}  // namespace shardwire::engine
