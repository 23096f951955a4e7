#pragma once

#include <deque>
#include <vector>

#include "core/fail.hpp"
#include "core/tensor/tensor.hpp"
#include "engine/memory/snapshots.hpp"
#include "engine/memory/views.hpp"

namespace shardwire::engine {

/// A reader's copies between views of one shape, with a cast where their types differ.
class ViewCopies {
 public:
  /// The result holds until the next call.
  Snapshot& add(const TensorView& from, const TensorView& to, std::string_view key) {
    Form& form = forms_.emplace_back();
    form.type.dtype = to.dtype;
    form.shard.strides = byte_strides(to);
    return copies_.emplace_back(Snapshot{&views_.emplace_back(footprint_of(from)), from.dtype,
                                         &form, static_cast<std::byte*>(to.data), key});
  }

  void run(net::Reactor& reactor) const {
    if (const Snapshot* overflowed = copy_and_cast(copies_, reactor)) {
      invalid("cannot cast '{}' to {}: it has a finite value that would become infinity",
              overflowed->key, to_string(overflowed->form->type.dtype));
    }
  }

 private:
  std::deque<layout::Footprint> views_;
  std::deque<Form> forms_;
  std::vector<Snapshot> copies_;
};

}  // namespace shardwire::engine
