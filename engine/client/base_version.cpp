#include "engine/client/base_version.hpp"

#include <algorithm>
#include <map>

#include "core/random.hpp"
#include "engine/memory/sampler.hpp"
#include "engine/memory/views.hpp"

namespace shardwire::engine {
namespace {

constexpr std::uint32_t kSamples = 32;

/// One element of the view, chosen by `sample`.
gpu::Window element_of(const layout::Footprint& view, std::uint32_t sample) {
  std::uint64_t address = view.address;
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    address += mix_bits((dim * kSamples) + sample + 1) % view.shape[dim] * view.strides[dim];
  }
  const auto size = std::min<std::uint8_t>(view.element_size, sizeof(std::uint64_t));
  return {address, size, sample, 0, 1, size};
}

std::vector<std::uint64_t> take_samples(std::span<const Part> parts) {
  std::vector<const TensorView*> tensors;
  for (const Part& part : parts) {
    if (part.tensor.num_elements() > 0) tensors.push_back(&part.tensor);
  }
  std::vector<std::uint64_t> samples(kSamples);
  std::map<Device, std::vector<gpu::Window>> by_device;
  for (std::uint32_t sample = 0; sample < kSamples && !tensors.empty(); ++sample) {
    const TensorView& tensor = *tensors[sample * tensors.size() / kSamples];
    if (tensor.tracking.has_moved()) continue;
    const layout::Footprint view = footprint_of(tensor);
    by_device[device_of(view)].push_back(element_of(view, sample));
  }
  for (const auto& [device, windows] : by_device) engine::add_hashes(device, windows, 0, samples);
  return samples;
}

}  // namespace

void BaseVersion::note(const RunVersion& run_version, std::span<const Part> parts) {
  samples_ = take_samples(parts);
  run_version_ = run_version;
}

std::optional<std::uint64_t> BaseVersion::for_read_of(const RunVersion& wanted,
                                                      std::span<const Part> parts) const {
  if (!run_version_ || run_version_->run != wanted.run ||
      run_version_->completed_at != wanted.completed_at) {
    return {};
  }
  const std::vector<std::uint64_t> now = take_samples(parts);
  std::uint32_t changed = 0;
  for (std::uint32_t i = 0; i < kSamples; ++i) changed += now[i] != samples_[i] ? 1 : 0;
  return changed <= kSamples / 2 ? std::optional(run_version_->version) : std::nullopt;
}

}  // namespace shardwire::engine
