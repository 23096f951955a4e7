#pragma once

#include <cstdint>
#include <type_traits>

#include <flatbuffers/flatbuffers.h>

#include "core/fail.hpp"

// FlatBuffers' verifier proves only that a list is aligned to four bytes, and its reader assumes
// more for 64-bit numbers and structs. Every generated header includes this, which checks it.
namespace shardwire::net {

template <class Item>
const Item* aligned_items(const std::uint8_t* list) {
  if (reinterpret_cast<std::uintptr_t>(list) % alignof(Item) != 0) {
    invalid("a message is damaged: one of its lists is not aligned");
  }
  return reinterpret_cast<const Item*>(list);
}

}  // namespace shardwire::net

// NOLINTBEGIN(readability-identifier-naming)
template <class Number>
  requires((std::is_arithmetic_v<Number> || std::is_enum_v<Number>) && alignof(Number) > 4)
struct flatbuffers::IndirectHelper<Number> {
  using return_type = Number;
  using mutable_return_type = Number;
  static constexpr std::size_t element_stride = sizeof(Number);

  static Number Read(const std::uint8_t* list, flatbuffers::uoffset_t index) {
    return shardwire::net::aligned_items<Number>(list)[index];
  }
};
#if FLATBUFFERS_VERSION_MAJOR * 100 + FLATBUFFERS_VERSION_MINOR < 2509
template <class Item>
  requires(alignof(Item) > 4)
struct flatbuffers::IndirectHelper<const Item*> {
  using return_type = const Item*;
  using mutable_return_type = Item*;
  static constexpr std::size_t element_stride = sizeof(Item);

  static const Item* Read(const std::uint8_t* list, flatbuffers::uoffset_t index) {
    return shardwire::net::aligned_items<Item>(list) + index;
  }
};
#else
// To be more specialised than FlatBuffers' own helper for structs, this repeats its condition.
template <class Item>
  requires(alignof(Item) > 4)
struct flatbuffers::IndirectHelper<
    const Item*,
    std::enable_if_t<!std::is_scalar<std::remove_pointer_t<const Item*> >::value &&
                     !flatbuffers::is_specialisation_of_Offset<const Item*>::value &&
                     !flatbuffers::is_specialisation_of_Offset64<const Item*>::value> > {
  using return_type = const Item*;
  using mutable_return_type = Item*;
  static constexpr std::size_t element_stride = sizeof(Item);

  static const Item* Read(const std::uint8_t* list, std::size_t index) {
    return shardwire::net::aligned_items<Item>(list) + index;
  }
};
#endif
// NOLINTEND(readability-identifier-naming)
