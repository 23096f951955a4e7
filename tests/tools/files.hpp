#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/immovable.hpp"
#include "shardwire/slice.hpp"

// Checkpoints for tests, written, read and sliced without the code under test.
namespace shardwire::test {

class ScratchFolder : Immovable {
 public:
  ScratchFolder();
  ~ScratchFolder();

  [[nodiscard]] std::string path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }
  /// Sorted, hidden ones included.
  [[nodiscard]] std::vector<std::string> names() const;

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& contents);

struct FileTensor {
  std::string dtype;
  Shape shape;
  std::string bytes;

  bool operator==(const FileTensor&) const = default;
};

using FileTensors = std::map<std::string, FileTensor>;

FileTensor random_tensor(const std::string& dtype, std::int64_t element_size, const Shape& shape);
/// Indices [start, stop) of one dim.
FileTensor narrow(const FileTensor& tensor, std::size_t dim, std::int64_t start, std::int64_t stop);
/// What `rank` holds in the layout RANKS:S(dim).
FileTensors shard_of(FileTensors tensors, std::size_t dim, std::int64_t ranks, std::int64_t rank);
/// Uneven, 0-d and empty tensors of several widths, which lie unaligned in a file.
FileTensors awkward_model();

/// A header's length and the header.
std::string with_length(const std::string& header);
/// With `__metadata__`, and no padding.
std::string encode_safetensors(const FileTensors& tensors);
FileTensors read_safetensors(const std::string& path);

}  // namespace shardwire::test
