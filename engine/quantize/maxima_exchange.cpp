#include "engine/quantize/maxima_exchange.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace shardwire::engine {

MaximaExchange::MaximaExchange(const ShareOptions& options)
    : group_(options), settings_(options.quantize.value_or(BlockFP8{})) {}

void MaximaExchange::agree(const Shards& shards, const std::exception_ptr& failure) {
  agreement_ = agree_on_slots(group_, settings_, failure ? nullptr : shards.get(), failure);
  shards_ = shards;
}

/// No other rank expects a collective, so none could be told.
void MaximaExchange::adopt_without_group(const Shards& shards) {
  if (const BlockLayout::Key* key = shards->layout.find_straddling()) {
    invalid(
        "cannot quantise '{}': its blocks now straddle ranks, and none did when it was shared; "
        "share it again on every rank",
        key->name);
  }
  agreement_.slots = local_slots(shards->layout);
  shards_ = shards;
}

QuantizerGroup::Numbers MaximaExchange::gather(std::span<const fp8::Magnitude> maxima) const {
  QuantizerGroup::Numbers slots(agreement_.slots.total);
  for (const auto [piece, slot] : agreement_.slots.links) {
    slots[slot] = std::max(slots[slot], static_cast<std::int32_t>(maxima[piece]));
  }
  return slots;
}

void MaximaExchange::combine(const Shards& shards, std::span<fp8::Magnitude> maxima,
                             const std::exception_ptr& failure) {
  const bool changed =
      !failure && shards != shards_ && shards->layout.shards() != shards_->layout.shards();
  if (!failure && !changed) shards_ = shards;
  if (agreement_.slots.shared == 0) {
    if (failure) std::rethrow_exception(failure);
    // A rank that was alone may have got a group since, as when FSDP wraps its model late.
    if (changed && agreement_.ranks == 1) agree(shards, nullptr);
    if (shards != shards_) adopt_without_group(shards);
  }

  QuantizerGroup::Numbers slots;
  for (bool agreed = false; !agreed;) {
    const bool fits = !failure && shards == shards_;
    slots = fits ? gather(maxima) : QuantizerGroup::Numbers(agreement_.slots.total);
    if (agreement_.slots.shared == 0) break;
    // The number after the shared slots says whether any rank has other shards than were agreed.
    QuantizerGroup::Numbers shared;
    shared.reserve(agreement_.slots.shared + 2);
    shared.assign(slots.begin(), slots.begin() + agreement_.slots.shared);
    shared.push_back(fits ? 0 : 1);
    group_.reduce(shared, failure);
    agreed = shared.back() == 0;
    if (!agreed) agree(shards, nullptr);
    if (agreed) std::copy(shared.begin(), shared.end() - 1, slots.begin());
  }
  for (const auto [piece, slot] : agreement_.slots.links) maxima[piece] = slots[slot];
}

}  // namespace shardwire::engine
