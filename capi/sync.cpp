#include "capi/sync.hpp"

#include <iterator>

struct shardwire_part_list {
  std::vector<shardwire::Part> parts;
  /// A provider that overlooks a failure must not publish or pull half a model.
  std::exception_ptr failure;
};

namespace shardwire::capi {

std::variant<std::vector<Part>, PartsProvider> parts_or_provider(const shardwire_part* parts,
                                                                 std::size_t count, Provide provide,
                                                                 void* context) {
  if (provide == nullptr) return to_parts(parts, count);
  if (count != 0) invalid("give `parts` or `provide`, not both");
  return PartsProvider([provide, context] {
    shardwire_part_list list;
    call_back("provide", provide, context, &list);
    if (list.failure) std::rethrow_exception(list.failure);
    return std::move(list.parts);
  });
}

std::function<bool()> to_parts_changed(bool (*parts_changed)(void*), void* context) {
  if (parts_changed == nullptr) return {};
  return [parts_changed, context] { return parts_changed(context); };
}

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_add_parts(shardwire_part_list* list, const shardwire_part* parts,
                                     size_t count) {
  return guarded([&] {
    shardwire_part_list& self = required(list, "list");
    try {
      std::ranges::move(to_parts(parts, count), std::back_inserter(self.parts));
    } catch (...) {
      self.failure = std::current_exception();
      throw;
    }
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
