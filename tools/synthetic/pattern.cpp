#include "tools/synthetic/pattern.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <span>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/tensor/tensor.hpp"
#include "gpu/copy.hpp"
#include "layout/selection.hpp"
#include "tools/cli/signals.hpp"

namespace shardwire::tools {
namespace {

/// Gets some of a part's memory, and the pattern that belongs there.
using Visitor = std::function<void(std::span<std::byte> memory, const std::byte* pattern)>;

/// Goes through a part in memory order. It avoids the planner, whose work it is there to check.
class PatternWalk {
 public:
  PatternWalk(const Part& part, const Visitor& visit)
      : visit_(visit),
        selection_(layout::select(part.slice, part.global_shape.value())),
        unit_(static_cast<std::int64_t>(element_size(part.tensor.dtype))),
        strides_(dense_strides(part.global_shape.value(), unit_)),
        next_(static_cast<std::byte*>(part.tensor.data)),
        seed_(mix_bytes(1, part.key)) {}

  void walk(std::size_t dim = 0, std::int64_t offset = 0) {
    if (strides_.empty()) {
      visit_bytes(0, unit_);
      return;
    }
    for (const layout::Interval& interval : selection_.intervals.at(dim)) {
      if (dim + 1 == strides_.size()) {
        visit_bytes(offset + (interval.start * unit_), interval.size() * unit_);
        continue;
      }
      for (std::int64_t i = interval.start; i < interval.stop; ++i)
        walk(dim + 1, offset + (i * strides_[dim]));
    }
  }

 private:
  static constexpr std::int64_t kWordBytes = sizeof(std::uint64_t);
  static constexpr std::int64_t kWords = 512;

  /// Word n of a whole tensor's bytes is a hash of the key and n.
  void visit_bytes(std::int64_t offset, std::int64_t length) {
    while (length > 0) {
      throw_if_stop_requested();
      const std::int64_t skipped = offset % kWordBytes;
      const std::int64_t size = std::min(length, (kWords * kWordBytes) - skipped);
      const std::uint64_t first = seed_ + (offset / kWordBytes);
      for (std::int64_t i = 0; i * kWordBytes < skipped + size; ++i)
        words_[i] = mix_bits(first + i);
      visit_(std::span(next_, size), reinterpret_cast<const std::byte*>(words_.data()) + skipped);
      next_ += size;
      offset += size;
      length -= size;
    }
  }

  const Visitor& visit_;
  layout::Selection selection_;
  std::int64_t unit_;
  Shape strides_;
  std::byte* next_;
  std::uint64_t seed_;
  std::array<std::uint64_t, kWords> words_{};
};

/// The part itself, or for one on a GPU a stand-in of zeros on the host.
Part host_part(Part part) {
  if (on_gpu(part)) part.tensor = allocate_tensor(part.tensor.shape, part.tensor.dtype);
  return part;
}

/// Between a part and its `host_part`, in either direction.
void copy_part(const Part& to, const Part& from) {
  if (to.tensor.data == from.tensor.data) return;
  const Device device = std::max(device_of(to.tensor.data), device_of(from.tensor.data));
  gpu::copy_bytes(device, to.tensor.data, from.tensor.data, to.tensor.num_bytes());
}

}  // namespace

bool on_gpu(const Part& part) {
  return device_of(part.tensor.data).is_gpu();
}

void fill_with_pattern(const std::vector<Part>& parts) {
  const Visitor fill = [](std::span<std::byte> memory, const std::byte* pattern) {
    std::memcpy(memory.data(), pattern, memory.size());
  };
  for (const Part& part : parts) {
    if (part.tensor.num_bytes() == 0) continue;
    const Part host = host_part(part);
    PatternWalk(host, fill).walk();
    copy_part(part, host);
  }
}

void verify_pattern(const std::vector<Part>& parts) {
  for (const Part& part : parts) {
    if (part.tensor.num_bytes() == 0) continue;
    const Part host = host_part(part);
    copy_part(host, part);
    const Visitor verify = [&](std::span<std::byte> memory, const std::byte* pattern) {
      if (std::memcmp(memory.data(), pattern, memory.size()) == 0) return;
      const std::byte* wrong =
          std::mismatch(pattern, pattern + memory.size(), memory.data()).second;
      fail(ErrorCode::System, "verification failed: byte {} of the slice of '{}' is wrong",
           wrong - static_cast<const std::byte*>(host.tensor.data), part.key);
    };
    PatternWalk(host, verify).walk();
  }
}

void clear_parts(const std::vector<Part>& parts) {
  for (const Part& part : parts) {
    if (part.tensor.num_bytes() == 0) continue;
    if (on_gpu(part)) {
      copy_part(part, host_part(part));
    } else {
      std::memset(part.tensor.data, 0, part.tensor.num_bytes());
    }
  }
}

}  // namespace shardwire::tools
