#pragma once

#include <algorithm>
#include <deque>

#include "core/random.hpp"
#include "gpu/copy.hpp"
#include "layout/selection.hpp"
#include "tests/engine/transport_fixture.hpp"

namespace shardwire::test {

/// Matrices of 16-bit elements, of which each step changes some.
class ChangingModel {
 public:
  ChangingModel(std::size_t keys, Shape shape) : shape_(std::move(shape)), values_(keys) {
    for (auto& values : values_) values.resize(shape_[0] * shape_[1]);
    step(1);
  }

  /// Changes that share of the elements of the first `keys` keys.
  void step(double share, std::size_t keys = SIZE_MAX) {
    const auto below = static_cast<std::uint64_t>(share * 1024);
    for (std::size_t key = 0; key < std::min(keys, values_.size()); ++key) {
      for (std::uint16_t& value : values_[key]) {
        const std::uint64_t bits = mix_bits(++draws_);
        if (bits % 1024 < below) value ^= static_cast<std::uint16_t>(bits >> 16U) | 1U;
      }
    }
  }

  [[nodiscard]] std::vector<Part> parts(const std::string& layout, std::int64_t rank,
                                        Storage storage = Storage::Host) const {
    std::vector<Part> parts;
    parts.reserve(values_.size());
    for (std::size_t key = 0; key < values_.size(); ++key) {
      parts.push_back(
          poisoned_part(std::to_string(key), shape_, rank_slice(layout, rank, shape_), storage));
      parts.back().tensor.dtype = DType::BFloat16;
    }
    return parts;
  }

  void write(const std::vector<Part>& parts) const {
    for (const Part& part : parts) overwrite(part, slice_for(part));
  }

  [[nodiscard]] bool is_in(const std::vector<Part>& parts) const {
    return std::ranges::all_of(
        parts, [&](const Part& part) { return bytes_of(part.tensor) == slice_for(part); });
  }

  static void flip_a_bit(const Part& part, std::size_t byte) {
    std::vector<std::byte> bytes = bytes_of(part.tensor);
    bytes.at(byte) ^= std::byte{4};
    overwrite(part, bytes);
  }

 private:
  static void overwrite(const Part& part, const std::vector<std::byte>& bytes) {
    if (const Device device = device_of(part.tensor.data); device.is_gpu()) {
      gpu::copy_bytes(device, part.tensor.data, bytes.data(), std::ssize(bytes));
    } else {
      std::ranges::copy(bytes, static_cast<std::byte*>(part.tensor.data));
    }
  }

  [[nodiscard]] std::vector<std::byte> slice_for(const Part& part) const {
    const auto box = layout::select(part.slice, shape_).intervals;
    const auto [left, right] = box.at(1).at(0);
    const std::span values(values_.at(std::stoul(part.key)));
    std::vector<std::byte> bytes;
    for (std::int64_t row = box.at(0).at(0).start; row < box[0][0].stop; ++row) {
      const auto run = std::as_bytes(values.subspan((row * shape_[1]) + left, right - left));
      bytes.insert(bytes.end(), run.begin(), run.end());
    }
    return bytes;
  }

  Shape shape_;
  std::vector<std::vector<std::uint16_t>> values_;
  std::uint64_t draws_ = 0;
};

/// The ranks of one job, each with a volume in this process.
class Trainers {
 public:
  Trainers(const std::string& registry, const ChangingModel& model, const std::string& layout,
           ShareOptions options, const TransportOptions& transport = {},
           Storage storage = Storage::Host)
      : model_(model) {
    for (options.rank = 0; options.rank < options.world_size; ++options.rank) {
      parts.push_back(model.parts(layout, options.rank, storage));
      shares.push_back(volumes.emplace_back(registry, VolumeOptions{transport})
                           .share("model", parts.back(), options));
    }
    publish();
  }

  /// Publishes the model as it is now, as the next version.
  void publish() {
    ++version;
    for (std::size_t rank = 0; rank < shares.size(); ++rank) {
      shares[rank].update(version, [&] { model_.write(parts[rank]); });
    }
  }

  std::uint64_t version = 0;
  std::vector<std::vector<Part>> parts;
  std::deque<Volume> volumes;
  std::vector<Share> shares;

 private:
  const ChangingModel& model_;
};

inline double wire_share(const Report& report) {
  return static_cast<double>(report.wire_bytes) / static_cast<double>(report.useful_bytes);
}

}  // namespace shardwire::test
