#pragma once

#include <memory>
#include <utility>

namespace shardwire {

/// Keeps something alive, or puts something off, until its last copy is dropped.
using Hold = std::shared_ptr<void>;

template <class Action>
Hold on_release(Action action) {
  return {nullptr, [action = std::move(action)](void*) { action(); }};
}

}  // namespace shardwire
