#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// Structs that C reads, and the memory that they point to.
namespace shardwire::capi {

/// Keeps values at fixed addresses until it is destroyed.
class Arena {
 public:
  template <class Value>
  const Value& keep(Value value) {
    auto held = std::make_shared<Value>(std::move(value));
    kept_.push_back(held);
    return *held;
  }

  const char* text(std::string_view text) { return keep(std::string(text)).c_str(); }

  /// Points into `texts`, which must last as long.
  const char* const* texts(const std::vector<std::string>& texts) {
    std::vector<const char*> pointers;
    pointers.reserve(texts.size());
    for (const std::string& each : texts) pointers.push_back(each.c_str());
    return keep(std::move(pointers)).data();
  }

  /// An array of pointers to `convert(item, arena)` for each item.
  template <class Items, class Convert>
  auto list(const Items& items, const Convert& convert) {
    using Struct = decltype(convert(*items.begin(), *this));
    std::vector<Struct> structs;
    structs.reserve(items.size());
    for (const auto& item : items) structs.push_back(sized(convert(item, *this)));
    std::vector<const Struct*> pointers;
    pointers.reserve(items.size());
    for (const Struct& each : keep(std::move(structs))) pointers.push_back(&each);
    return keep(std::move(pointers)).data();
  }

  template <class Struct>
  static Struct sized(Struct value) {
    value.struct_size = sizeof value;
    return value;
  }

 private:
  std::vector<std::shared_ptr<const void>> kept_;
};

template <class Struct>
struct HandedOver : Struct {
  Arena arena;
};

/// `convert(source, arena)`, which may point into both until `take_back`.
template <class Source, class Convert>
auto hand_over(Source source, const Convert& convert) {
  using Struct = decltype(convert(source, std::declval<Arena&>()));
  auto result = std::make_unique<HandedOver<Struct>>();
  Arena& arena = result->arena;
  static_cast<Struct&>(*result) = Arena::sized(convert(arena.keep(std::move(source)), arena));
  return static_cast<const Struct*>(result.release());
}

template <class Struct>
void take_back(const Struct* result) {
  delete static_cast<const HandedOver<Struct>*>(result);
}

}  // namespace shardwire::capi
