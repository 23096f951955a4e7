#include "engine/client/staged_copy.hpp"

#include "core/fail.hpp"
#include "core/tensor/tensor.hpp"
#include "engine/memory/view_copies.hpp"
#include "engine/memory/views.hpp"
#include "gpu/gather.hpp"
#include "layout/host_copy.hpp"

namespace shardwire::engine {
namespace {

/// The numbers of the live tensors that have a copy of their own.
std::vector<std::size_t> copied_tensors(const StagedParts& copy, std::span<const Part> live) {
  std::vector<std::size_t> numbers;
  for (std::size_t i = 0; i < live.size(); ++i) {
    if (copy.types()[i] && copy.aliases()[i] == i && live[i].tensor.num_elements() > 0) {
      numbers.push_back(i);
    }
  }
  return numbers;
}

/// A live tensor's dims may be those of its slice, split.
TensorView shaped_like(const TensorView& live, const Part& copied) {
  return {copied.tensor.data, copied.tensor.dtype, live.shape};
}

}  // namespace

bool mirrors_live(const StagedParts& copy, std::span<const Part> live) {
  // The others are read twice, as a delta and then whole.
  constexpr std::int64_t kAllButOneIn = 10;
  std::int64_t others = copy.staged_bytes();
  for (const std::size_t i : copied_tensors(copy, live)) {
    if (live[i].tensor.dtype == copy.parts()[i].tensor.dtype) others -= live[i].tensor.num_bytes();
  }
  return others <= copy.staged_bytes() / kAllButOneIn;
}

void copy_from_live(const StagedParts& copy, std::span<const Part> live, net::Reactor& reactor) {
  ViewCopies copies;
  for (const std::size_t i : copied_tensors(copy, live)) {
    const TensorView& from = live[i].tensor;
    const TensorView to = shaped_like(from, copy.parts()[i]);
    if (from.dtype != to.dtype || from.tracking.has_moved()) continue;
    if (shardwire::device_of(from.data) == shardwire::device_of(to.data)) {
      copies.add(from, to, live[i].key);
      continue;
    }
    const auto unit = static_cast<std::int64_t>(element_size(to.dtype));
    gpu::visit_on_host(layout::copy_between(from.shape, unit, byte_strides(from), byte_strides(to)),
                       static_cast<const std::byte*>(from.data),
                       [&](const StridedCopy& piece, const std::byte* on_host) {
                         layout::copy_on_host(piece, on_host, static_cast<std::byte*>(to.data));
                       });
  }
  copies.run(reactor);
}

void begin_commit(const StagedParts& copy, std::span<const Part> live) {
  const std::vector<std::size_t> numbers = copied_tensors(copy, live);
  for (const std::size_t i : numbers) {
    const Device staged_on = shardwire::device_of(copy.parts()[i].tensor.data);
    if (live[i].tensor.tracking.has_moved()) {
      invalid("the destination of '{}' was freed or moved", live[i].key);
    }
    const layout::Footprint view = footprint_of(live[i].tensor);
    if (staged_on.is_gpu() && device_of(view) != staged_on) {
      invalid("the destination of '{}' has left {}, where it was staged; stage again", live[i].key,
              to_string(staged_on));
    }
  }
  for (const std::size_t i : numbers) count_write(live[i].tensor.tracking);
}

void copy_to_live(const StagedParts& copy, std::span<const Part> live, net::Reactor& reactor,
                  const StagedLoader& load) {
  ViewCopies copies;
  for (const std::size_t i : copied_tensors(copy, live)) {
    const TensorView& to = live[i].tensor;
    const TensorView from = shaped_like(to, copy.parts()[i]);
    Snapshot& snapshot = copies.add(from, to, live[i].key);
    const Device device = shardwire::device_of(to.data);
    if (device == shardwire::device_of(from.data)) continue;
    snapshot.upload_to = device;
    snapshot.pinned = copy.pinned_on(device, from.data);
  }
  copies.run(reactor);
  copy.load_all(load);
}

}  // namespace shardwire::engine
