#include "engine/memory/sampler.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/random.hpp"
#include "gpu/digest.hpp"
#include "layout/sample.hpp"

namespace shardwire::engine {
namespace {

/// Nearly every window misses the cache, so this many are fetched ahead.
constexpr std::ptrdiff_t kWindowsAhead = 16;

static_assert(gpu::Window::kWords * sizeof(std::uint64_t) == layout::kWindowBytes);

std::uint64_t hash_on_host(const gpu::Window& window) {
  std::array<std::uint64_t, gpu::Window::kWords> words{};
  const auto* data = std::bit_cast<const std::byte*>(window.address);
  const std::size_t size = window.element_size;
  if (window.stride == window.element_size && window.elements * size == sizeof words) {
    std::memcpy(words.data(), data, sizeof words);
  } else {
    std::byte* bytes = std::as_writable_bytes(std::span(words)).data();
    for (std::int64_t i = 0; i < window.elements; ++i) {
      std::memcpy(bytes + (i * size), data + (i * window.stride), size);
    }
  }
  std::uint64_t hash = 0;
  for (std::uint32_t i = 0; i < words.size(); ++i)
    hash += gpu::hash_word(words[i], window.place, i);
  return hash;
}

}  // namespace

void add_hashes(Device device, std::span<const gpu::Window> windows, std::uint32_t first_tag,
                std::span<std::uint64_t> sums) {
  if (device.is_gpu()) {
    gpu::add_hashes(device, windows, first_tag, sums);
    return;
  }
  for (auto window = windows.begin(); window != windows.end(); ++window) {
    if (windows.end() - window > kWindowsAhead) {
      __builtin_prefetch(std::bit_cast<const void*>(window[kWindowsAhead].address));
    }
    sums[window->tag - first_tag] += hash_on_host(*window);
  }
}

Sampler::Sampler(const Manifest& manifest, std::uint32_t buffer,
                 std::span<const datapath::Region* const> regions) {
  std::vector<layout::Sample> samples;
  samples.reserve(manifest.forms.size());
  for (const Form& form : manifest.forms) {
    samples.push_back(layout::sample_of(layout::local_shape(form.shard.selection),
                                        form.shard.strides,
                                        static_cast<std::int64_t>(element_size(form.type.dtype))));
  }
  for (std::uint32_t index = 0; index < manifest.size(); ++index) {
    seeds_.push_back(mix_bytes(0, manifest.key(index)));
    const std::size_t size = element_size(manifest.form(index).type.dtype);
    const layout::Sample& sample = samples[manifest.form_list->forms[index]];
    if (sample.elements == 0) continue;

    const datapath::Region& region = *regions[index];
    const std::byte* data = region.data() + manifest.place(buffer, index).offset;
    if (region.device().is_gpu()) gpu_regions_.insert(&region);
    std::vector<gpu::Window>& windows = windows_[region.device()];
    for (std::uint16_t place = 0; const std::int64_t start : sample.starts) {
      windows.push_back({std::bit_cast<std::uint64_t>(data + start), sample.stride, index, place++,
                         static_cast<std::uint8_t>(sample.elements),
                         static_cast<std::uint8_t>(size)});
    }
  }
}

void Sampler::measure(std::size_t first, std::span<std::uint64_t> fingerprints) const {
  std::ranges::copy(std::span(seeds_).subspan(first, fingerprints.size()), fingerprints.begin());
  for (const auto& [device, all] : windows_) {
    const std::span windows(
        std::ranges::lower_bound(all, first, {}, &gpu::Window::tag),
        std::ranges::lower_bound(all, first + fingerprints.size(), {}, &gpu::Window::tag));
    engine::add_hashes(device, windows, first, fingerprints);
  }
  // Readers add up fingerprints, and must notice if two keys have swapped their values.
  for (std::uint64_t& fingerprint : fingerprints) fingerprint = mix_bits(fingerprint);
}

bool Sampler::is_stale() const {
  return std::ranges::any_of(gpu_regions_, &datapath::Region::is_stale);
}

}  // namespace shardwire::engine
