#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"

namespace shardwire {

/// Whole pages of memory, unmapped on destruction.
class Mapping : Immovable {
 public:
  /// Zeroed memory of this process alone.
  static std::shared_ptr<Mapping> anonymous(std::int64_t size);
  /// Zeroed memory in a memfd, sealed so that others can map it but neither write nor resize it.
  static std::shared_ptr<Mapping> shareable(std::int64_t size);
  /// A peer's shareable memory, read-only. Refuses a file that could shrink under the mapping.
  static std::shared_ptr<Mapping> of_peer(const FileDescriptor& file, std::int64_t size);

  Mapping(std::int64_t size, int protection, int flags, int fd);
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// The memfd of shareable memory, else -1.
  [[nodiscard]] int fd() const { return file_.get(); }

 private:
  std::byte* data_ = nullptr;
  std::int64_t size_;
  FileDescriptor file_;
};

/// Refuses `size` more bytes if the machine or this container lacks them. Mapping them would
/// succeed, and end in the OOM killer.
void check_free_memory(std::int64_t size, std::string_view purpose);

}  // namespace shardwire
