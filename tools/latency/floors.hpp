#pragma once

#include <memory>
#include <string_view>

#include "core/immovable.hpp"

namespace shardwire::tools::latency {

/// The plainest exchange that does a post's work: a request to another thread, the bytes, and an
/// answer, with no checks. Its bytes are contiguous, and always the same ones.
class Floor : Immovable {
 public:
  virtual ~Floor() = default;
  virtual void exchange() = 0;
};

/// Null for a transport that has none. With `spins`, neither thread ever sleeps.
std::unique_ptr<Floor> make_floor(std::string_view transport, std::size_t bytes, bool writes,
                                  bool spins);

}  // namespace shardwire::tools::latency
