#include "net/rpc/message.hpp"

#include <flatbuffers/minireflect.h>

namespace shardwire::net {
namespace {

/// Room for writers that point at one list from several tables, as a manifest's does.
constexpr std::size_t kCopiesPerMessage = 16;
constexpr std::size_t kCopiedBytesForAny = kMiB;

struct Decoding {
  std::uintptr_t begin = 0;
  std::size_t size = 0;
  std::size_t bytes_left = 0;
};
thread_local Decoding decoding;

const std::uint8_t* follow(const std::uint8_t* offset) {
  return offset + flatbuffers::ReadScalar<flatbuffers::uoffset_t>(offset);
}

/// Counts what a field or a list's item points at. The schemas have no unions, and no deprecated
/// fields, which the verifier would skip.
// NOLINTNEXTLINE(misc-no-recursion): the verifier has limited the depth.
void count_target(const std::uint8_t* value, flatbuffers::ElementaryType kind,
                  const flatbuffers::TypeTable* type) {
  if (kind == flatbuffers::ET_STRING) {
    count_copy(value, reinterpret_cast<const flatbuffers::String*>(follow(value))->size());
  } else if (kind == flatbuffers::ET_SEQUENCE && type->st == flatbuffers::ST_TABLE) {
    count_copy_of_table(follow(value), *type);
  }
}

}  // namespace

void start_decoding(ByteSpan message) {
  decoding = {.begin = reinterpret_cast<std::uintptr_t>(message.data()),
              .size = message.size(),
              .bytes_left = (kCopiesPerMessage * message.size()) + kCopiedBytesForAny};
}

void count_copy(const void* source, std::size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(source) - decoding.begin >= decoding.size) return;
  if (bytes > decoding.bytes_left) {
    invalid("a message of {} bytes is damaged: it would decode to over {} times its size",
            decoding.size, kCopiesPerMessage);
  }
  decoding.bytes_left -= bytes;
}

// NOLINTNEXTLINE(misc-no-recursion)
void count_copy_of_table(const void* table, const flatbuffers::TypeTable& type) {
  for (std::size_t index = 0; index < type.num_elems; ++index) {
    const std::uint8_t* field = static_cast<const flatbuffers::Table*>(table)->GetAddressOf(
        flatbuffers::FieldIndexToOffset(static_cast<flatbuffers::voffset_t>(index)));
    if (field == nullptr) continue;
    const flatbuffers::TypeCode code = type.type_codes[index];
    const auto kind = static_cast<flatbuffers::ElementaryType>(code.base_type);
    const auto* inner = code.sequence_ref >= 0 ? type.type_refs[code.sequence_ref]() : nullptr;
    if (code.is_repeating == 0) {
      count_target(field, kind, inner);
      continue;
    }
    const auto& list = *reinterpret_cast<const flatbuffers::Vector<std::uint8_t>*>(follow(field));
    const std::size_t item_bytes = flatbuffers::InlineSize(kind, inner);
    count_copy(field, list.size() * item_bytes);
    if (kind != flatbuffers::ET_STRING && kind != flatbuffers::ET_SEQUENCE) continue;
    for (std::size_t i = 0; i < list.size(); ++i) {
      count_target(list.Data() + (i * item_bytes), kind, inner);
    }
  }
}

}  // namespace shardwire::net
