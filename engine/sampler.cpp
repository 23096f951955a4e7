#include "engine/sampler.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/random.hpp"
#include "gpu/gather.hpp"
#include "layout/copies.hpp"
#include "layout/run_cursor.hpp"
#include "layout/sample.hpp"

namespace shardwire::engine {
namespace {

/// Nearly every window misses the cache, so this many are fetched ahead.
constexpr std::ptrdiff_t kWindowsAhead = 16;

}  // namespace

std::uint64_t seed_of(const Entry& entry) {
  return mix_bytes(0, entry.key);
}

Sampler::Sampler(const Manifest& manifest, std::uint32_t buffer,
                 std::span<const endpoint::Region* const> regions) {
  for (const Entry& entry : manifest.entries) {
    const auto index = static_cast<std::uint32_t>(seeds_.size());
    seeds_.push_back(seed_of(entry));
    const auto size = static_cast<std::int64_t>(element_size(entry.type().dtype));
    const layout::Sample sample =
        layout::sample_of(layout::local_shape(entry.selection()), entry.form->shard.strides, size);
    if (sample.elements == 0) continue;

    const endpoint::Region& region = *regions[entry.place];
    const std::byte* data =
        region.data() + manifest.buffers[buffer][entry.place].offset + entry.offset;
    Window window{data, sample.stride, index, static_cast<std::uint8_t>(sample.elements),
                  static_cast<std::uint8_t>(size)};
    StridedCopy starts{.run_length = size, .loops = sample.windows};
    if (region.device().is_gpu()) {
      gpu_regions_.insert(&region);
      starts.loops.push_back({sample.elements, sample.stride});
      window.stride = size;
      on_gpus_[region.device()].copies.push_back({data, nullptr, starts});
      on_gpus_[region.device()].windows.push_back(window);
      continue;
    }
    for (layout::RunCursor start(starts); !start.done(); start.advance(size)) {
      window.data = data + start.source_offset();
      on_host_.push_back(window);
    }
  }
}

void Sampler::add(const Window& window, std::uint64_t& fingerprint) {
  std::array<std::uint64_t, layout::kWindowBytes / sizeof(std::uint64_t)> words{};
  const std::size_t size = window.element_size;
  if (window.stride == window.element_size && window.elements * size == sizeof words) {
    std::memcpy(words.data(), window.data, sizeof words);
  } else {
    std::byte* bytes = std::as_writable_bytes(std::span(words)).data();
    for (std::int64_t i = 0; i < window.elements; ++i) {
      std::memcpy(bytes + (i * size), window.data + (i * window.stride), size);
    }
  }
  for (const std::uint64_t word : words) fingerprint = mix_bits(fingerprint + word);
}

void Sampler::measure(std::size_t first, std::span<std::uint64_t> fingerprints) const {
  std::ranges::copy(std::span(seeds_).subspan(first, fingerprints.size()), fingerprints.begin());
  const auto wanted = [&](const std::vector<Window>& all) {
    return std::span(
        std::ranges::lower_bound(all, first, {}, &Window::entry),
        std::ranges::lower_bound(all, first + fingerprints.size(), {}, &Window::entry));
  };

  const std::span<const Window> windows = wanted(on_host_);
  for (auto window = windows.begin(); window != windows.end(); ++window) {
    if (windows.end() - window > kWindowsAhead) __builtin_prefetch(window[kWindowsAhead].data);
    add(*window, fingerprints[window->entry - first]);
  }

  for (const auto& [device, all] : on_gpus_) {
    const std::span<const Window> kinds = wanted(all.windows);
    const auto copies =
        std::span(all.copies).subspan(kinds.data() - all.windows.data(), kinds.size());
    gpu::gather_on_host(device, copies, [&](std::size_t copy, ByteSpan bytes) {
      Window window = kinds[copy];
      for (; !bytes.empty(); bytes = bytes.subspan(window.elements * window.stride)) {
        window.data = std::as_bytes(bytes).data();
        add(window, fingerprints[window.entry - first]);
      }
    });
  }
}

bool Sampler::is_stale() const {
  return std::ranges::any_of(gpu_regions_, &endpoint::Region::is_stale);
}

}  // namespace shardwire::engine
