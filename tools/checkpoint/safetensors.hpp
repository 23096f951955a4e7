#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <boost/json/object.hpp>

#include "tools/checkpoint/model.hpp"

// The safetensors format, with no I/O: a 64-bit little-endian length, a JSON header of that length,
// then the tensors' row-major bytes with no gaps.
namespace shardwire::tools::safetensors {

inline constexpr std::int64_t kLengthBytes = 8;
/// The reference implementation's limit.
inline constexpr std::int64_t kMaxHeaderBytes = 100'000'000;

struct Entry {
  TensorSpec tensor;        ///< Its shape counts elements, where the header counts packed values.
  std::int64_t offset = 0;  ///< From the end of the header.
};

/// From a file's first `kLengthBytes` bytes, or all that it has. Refuses a length that cannot be.
std::int64_t header_length(std::string_view start, std::int64_t file_size);

/// The entries in the order of their data. Refuses a header that does not account for exactly the
/// `data_bytes` that follow it.
std::vector<Entry> parse_header(std::string_view json, std::int64_t data_bytes);

/// The length and the header, for data that follows in the order of `tensors`.
std::string make_header(const Model& tensors);

/// A JSON file that an editor may have saved. Errors call it `what`.
boost::json::object parse_file(std::string_view text, std::string_view what);

/// The file of each tensor, from the index of a checkpoint that has several.
std::map<std::string, std::string> parse_index(std::string_view json);

/// The file or index that a model's config.json names as its weights, if it names one.
std::optional<std::string> parse_config(std::string_view json);

}  // namespace shardwire::tools::safetensors
