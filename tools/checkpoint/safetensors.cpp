#include "tools/checkpoint/safetensors.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include <boost/endian/conversion.hpp>
#include <boost/json/stream_parser.hpp>
#include <boost/json/value.hpp>

#include "core/checked.hpp"
#include "core/printable.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "tools/checkpoint/packing.hpp"
#include "tools/cli/record.hpp"

namespace shardwire::tools::safetensors {
namespace {

namespace json = boost::json;

constexpr std::string_view kMetadata = "__metadata__";

constexpr std::array<std::pair<std::string_view, DType>, 22> kDTypes = {{
    {"BOOL", DType::Bool},
    {"U8", DType::UInt8},
    {"I8", DType::Int8},
    {"U16", DType::UInt16},
    {"I16", DType::Int16},
    {"U32", DType::UInt32},
    {"I32", DType::Int32},
    {"U64", DType::UInt64},
    {"I64", DType::Int64},
    {"F16", DType::Float16},
    {"BF16", DType::BFloat16},
    {"F32", DType::Float32},
    {"F64", DType::Float64},
    {"C64", DType::Complex64},
    {"F8_E4M3", DType::Float8E4M3},
    {"F8_E5M2", DType::Float8E5M2},
    {"F8_E4M3FNUZ", DType::Float8E4M3Fnuz},
    {"F8_E5M2FNUZ", DType::Float8E5M2Fnuz},
    {"F8_E8M0", DType::Float8E8M0Fnu},
    {"F4", DType::Float4E2M1FnX2},
    {"F6_E2M3", DType::Float6E2M3FnX4},
    {"F6_E3M2", DType::Float6E3M2FnX4},
}};

json::object parse_object(std::string_view text, std::string_view what) {
  json::stream_parser parser;
  boost::system::error_code error;
  const std::size_t parsed = parser.write(text, error);
  if (!error) parser.finish(error);
  if (error) {
    constexpr std::size_t kBytesShown = 16;
    const std::string_view rest = text.substr(parsed, kBytesShown);
    invalid("the {} is not valid JSON in UTF-8: {} in line {}, at {}", what, error.message(),
            std::ranges::count(text.substr(0, parsed), '\n') + 1,
            rest.empty() ? "its end" : fmt::format("byte {}, '{}'", parsed, printable(rest)));
  }
  json::value value = parser.release();
  if (!value.is_object()) invalid("the {} is not a JSON object", what);
  return std::move(value.get_object());
}

const json::value& field(const json::value& entry, std::string_view name) {
  const json::value* value = entry.is_object() ? entry.get_object().if_contains(name) : nullptr;
  if (value == nullptr) invalid("it has no \"{}\"", name);
  return *value;
}

Shape sizes_field(const json::value& entry, std::string_view name) {
  const json::array* list = field(entry, name).if_array();
  const auto is_size = [](const json::value& item) {
    return item.is_int64() && item.get_int64() >= 0;
  };
  if (list == nullptr || !std::ranges::all_of(*list, is_size)) {
    invalid("its \"{}\" is not a list of whole numbers from 0 to 2^63", name);
  }
  Shape sizes;
  for (const json::value& item : *list) sizes.push_back(item.get_int64());
  return sizes;
}

DType dtype_field(const json::value& entry) {
  const json::string* text = field(entry, "dtype").if_string();
  if (text == nullptr) invalid("its \"dtype\" is not a string");
  const std::string_view wanted = *text;
  for (const auto& [name, dtype] : kDTypes) {
    if (name == wanted) return dtype;
  }
  fail(ErrorCode::Unsupported, "its dtype {} is not supported", wanted);
}

std::string_view dtype_name(const TensorSpec& tensor) {
  for (const auto& [name, dtype] : kDTypes) {
    if (dtype == tensor.dtype) return name;
  }
  fail(
      ErrorCode::Unsupported,
      "'{}' is {}, which a safetensors file cannot hold; publish it as integers, or get other keys",
      tensor.name, to_string(tensor.dtype));
}

std::int64_t size_of(const TensorSpec& tensor) {
  return count_bytes(tensor.shape, tensor.dtype);
}

Entry parse_entry(std::string_view name, const json::value& value) {
  const DType dtype = dtype_field(value);
  const Shape shape = sizes_field(value, "shape");
  TensorSpec tensor{std::string(name), dtype, shape_in_elements(shape, dtype)};
  const Shape offsets = sizes_field(value, "data_offsets");
  if (offsets.size() != 2 || offsets[1] - offsets[0] != size_of(tensor)) {
    invalid("{} {} takes {} bytes, but its data_offsets are {}", to_string(dtype),
            format_shape(shape), size_of(tensor), format_shape(offsets));
  }
  return {std::move(tensor), offsets[0]};
}

void check_back_to_back(const std::vector<Entry>& entries, std::int64_t data_bytes) {
  std::int64_t end = 0;
  std::string_view previous;
  for (const auto& [tensor, offset] : entries) {
    if (size_of(tensor) == 0) continue;
    if (offset < end) invalid("the tensors '{}' and '{}' overlap", previous, tensor.name);
    if (offset > end) invalid("no tensor has the {} bytes before '{}'", offset - end, tensor.name);
    end = offset + size_of(tensor);
    previous = tensor.name;
  }
  if (end > data_bytes) {
    invalid("the file is truncated: its header describes {} bytes of data, but only {} follow", end,
            data_bytes);
  }
  if (end < data_bytes) invalid("no tensor has the file's last {} bytes", data_bytes - end);
}

}  // namespace

std::int64_t header_length(std::string_view start, std::int64_t file_size) {
  if (start.size() < kLengthBytes) {
    invalid("the file is truncated: {} bytes are too few for a safetensors file", file_size);
  }
  const std::uint64_t length =
      boost::endian::load_little_u64(reinterpret_cast<const unsigned char*>(start.data()));
  if (length > kMaxHeaderBytes) {
    if (start.starts_with("version ")) invalid("this is a Git LFS pointer; run `git lfs pull`");
    if (start.starts_with("GGUF")) invalid("this is a GGUF file; convert it to safetensors");
    if (start.starts_with("PK\3\4")) {
      invalid("this is a zip archive, such as torch.save writes; convert it to safetensors");
    }
    invalid("this is not a safetensors file: its header would be {} bytes long", length);
  }
  if (std::cmp_greater(length, file_size - kLengthBytes)) {
    invalid("the file is truncated: it has {} bytes, and its header alone needs {}", file_size,
            length + kLengthBytes);
  }
  return static_cast<std::int64_t>(length);
}

std::vector<Entry> parse_header(std::string_view json, std::int64_t data_bytes) {
  std::vector<Entry> entries;
  for (const auto& member : parse_object(json, "header")) {
    const std::string_view name = member.key();
    if (name == kMetadata) continue;
    try {
      entries.push_back(parse_entry(name, member.value()));
    } catch (const Error& error) {
      throw in_context(fmt::format("tensor '{}'", name), error);
    }
  }
  std::ranges::stable_sort(entries, {}, &Entry::offset);
  check_back_to_back(entries, data_bytes);
  return entries;
}

std::string make_header(const Model& tensors) {
  Record header;
  std::int64_t end = 0;
  for (const TensorSpec& tensor : tensors) {
    if (tensor.name == kMetadata) invalid("safetensors reserves the name {}", kMetadata);
    const std::int64_t begin = std::exchange(end, checked_add(end, size_of(tensor)));
    header.add(tensor.name, Record()
                                .add("dtype", dtype_name(tensor))
                                .add("shape", shape_in_values(tensor.shape, tensor.dtype))
                                .add("data_offsets", Shape{begin, end}));
  }
  // Spaces align the data, for readers that map the file.
  std::string text = header.text();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');

  std::string length(kLengthBytes, '\0');
  boost::endian::store_little_u64(reinterpret_cast<unsigned char*>(length.data()), text.size());
  return length + text;
}

json::object parse_file(std::string_view text, std::string_view what) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  if (text.substr(0, 4).find('\0') != std::string_view::npos) {
    invalid("the {} is in UTF-16 or is not text; save it as UTF-8", what);
  }
  return parse_object(text, what);
}

std::map<std::string, std::string> parse_index(std::string_view json) {
  const json::object index = parse_file(json, "index");
  const json::value* weight_map = index.if_contains("weight_map");
  if (weight_map == nullptr || !weight_map->is_object()) {
    invalid("the index has no \"weight_map\" object");
  }
  std::map<std::string, std::string> files;
  for (const auto& member : weight_map->get_object()) {
    const std::string_view name = member.key();
    const json::string* file = member.value().if_string();
    if (file == nullptr || file->empty()) invalid("the index gives no file name for '{}'", name);
    if (file->find('\0') != json::string::npos) {
      invalid("the index gives a file name that holds a NUL for '{}'", name);
    }
    files.emplace(name, std::string_view(*file));
  }
  return files;
}

std::optional<std::string> parse_config(std::string_view json) {
  constexpr std::string_view kField = "transformers_weights";
  // Python writes Infinity and NaN, which are not JSON, so a config is parsed only if it matters.
  std::string letters(json);
  std::erase(letters, '\0');
  if (letters.find(kField) == std::string::npos) return std::nullopt;

  const json::object config = parse_file(json, "config");
  const json::value* value = config.if_contains(kField);
  if (value == nullptr || value->is_null()) return std::nullopt;
  const json::string* file = value->if_string();
  if (file == nullptr || file->empty() || file->find('\0') != json::string::npos) {
    invalid("its \"{}\" is not a file name", kField);
  }
  return std::string(*file);
}

}  // namespace shardwire::tools::safetensors
