#include "engine/quantize/quantizer_group.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "core/fail.hpp"

namespace shardwire::engine {
namespace {

/// An error's code, and then a character of its text in each number.
using PackedError = std::array<std::int32_t, 1024>;

PackedError pack(const std::exception_ptr& failure) {
  PackedError packed{};
  try {
    std::rethrow_exception(failure);
  } catch (...) {
    const Error error = current_error();
    packed.front() = static_cast<std::int32_t>(error.code());
    std::ranges::transform(std::string_view(error.what()).substr(0, packed.size() - 1),
                           packed.begin() + 1, [](unsigned char byte) { return byte; });
  }
  return packed;
}

}  // namespace

QuantizerGroup::QuantizerGroup(const ShareOptions& options)
    : all_reduce_(options.world_size > 1 ? options.group : nullptr),
      rank_(options.rank),
      world_size_(options.world_size) {}

void QuantizerGroup::reduce(Numbers& numbers, const std::exception_ptr& failure) const {
  if (!all_reduce_) {
    if (failure) std::rethrow_exception(failure);
    return;
  }
  // The maximum of this last number picks the lowest rank that has failed.
  numbers.push_back(failure ? static_cast<std::int32_t>(world_size_ - rank_) : 0);
  std::size_t failed = world_size_;
  PackedError error{};
  const std::exception_ptr broken = attempt([&] {
    all_reduce_(numbers);
    failed -= numbers.back();
    if (failed == world_size_) return;
    if (failure && failed == rank_) error = pack(failure);
    all_reduce_(error);
  });
  numbers.pop_back();
  if (failure || broken) std::rethrow_exception(failure ? failure : broken);
  if (failed == world_size_) return;
  const std::string text(error.begin() + 1, std::find(error.begin() + 1, error.end(), 0));
  fail(static_cast<ErrorCode>(error.front()), "rank {} failed: {}", failed, text);
}

void QuantizerGroup::confirm(const std::exception_ptr& failure) const {
  Numbers none;
  reduce(none, failure);
}

}  // namespace shardwire::engine
