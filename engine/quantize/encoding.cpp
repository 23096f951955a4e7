#include "engine/quantize/encoding.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "engine/quantize/host_pass.hpp"
#include "gpu/quantize.hpp"

namespace shardwire::engine {

Encoding::Encoding(const BlockLayout& layout, const BlockFP8& settings,
                   std::span<const ShardMemory> shards, net::Reactor& reactor)
    : rule_{settings.eps, settings.scale == BlockFP8::Scale::Ue8m0},
      reactor_(&reactor),
      maxima_(layout.pieces()) {
  for (const BlockLayout::Key& key : layout.keys()) {
    for (const BlockLayout::Held& held : key.held) {
      const ShardMemory& memory = shards[held.shard];
      fp8::Rectangle& rectangle = rectangles_[memory.device].emplace_back(held.rectangle);
      rectangle.values += memory.values;
      rectangle.codes += memory.codes.first;
      rectangle.scales += memory.scales.first;
      rectangle.of_codes = memory.codes;
      rectangle.of_scales = memory.scales;
    }
  }
  run(fp8::Pass::Measure);
  for (const BlockLayout::Key& key : layout.keys()) {
    for (const BlockLayout::Held& held : key.held) {
      const auto own = maxima().subspan(held.rectangle.first_piece, held.rectangle.pieces());
      if (!fp8::is_finite(std::ranges::max(own))) {
        invalid("cannot quantise '{}': it has a NaN or an infinity", key.name);
      }
    }
  }
}

void Encoding::finish() {
  for (auto& [device, rectangles] : rectangles_) {
    std::erase_if(rectangles, [](const fp8::Rectangle& each) { return each.is_whole(); });
  }
  run(fp8::Pass::Finish);
}

void Encoding::run(fp8::Pass pass) {
  for (const auto& [device, rectangles] : rectangles_) {
    if (rectangles.empty()) continue;
    if (device.is_gpu()) {
      gpu::quantize(device, rectangles, rule_, pass, maxima_);
    } else {
      quantize_on_host(rectangles, rule_, pass, maxima_, *reactor_);
    }
  }
}

}  // namespace shardwire::engine
