// The parts of a checkpoint that are parsed: a file's first bytes, its header, and an index.

#include <set>

#include "core/parsing.hpp"
#include "core/tensor/tensor.hpp"
#include "tests/fuzz/fuzzing.hpp"
#include "tools/checkpoint/safetensors.hpp"

namespace shardwire::fuzz {
namespace {

namespace safetensors = tools::safetensors;
using safetensors::kLengthBytes;

tools::Model check_entries(const std::vector<safetensors::Entry>& entries,
                           std::int64_t data_bytes) {
  tools::Model model;
  std::set<std::string> names;
  std::int64_t end = 0;
  for (const auto& [tensor, offset] : entries) {
    const std::int64_t size = count_bytes(tensor.shape, tensor.dtype);
    require(size == 0 ? offset >= 0 : offset == end, "tensors lie back to back");
    require(names.insert(tensor.name).second, "a name comes once");
    end += size;
    model.push_back(tensor);
  }
  require(end == data_bytes, "the tensors fill the file");
  return model;
}

void check_header(std::string_view json, std::int64_t data_bytes) {
  const auto entries = accepted([&] { return safetensors::parse_header(json, data_bytes); });
  if (!entries) return;
  const tools::Model model = check_entries(*entries, data_bytes);
  const std::string written = safetensors::make_header(model);
  const auto again = safetensors::parse_header(written.substr(kLengthBytes), data_bytes);
  require(check_entries(again, data_bytes) == model, "a header round-trips");
}

void try_file(std::string_view file) {
  const auto length = accepted(
      [&] { return safetensors::header_length(file.substr(0, kLengthBytes), std::ssize(file)); });
  if (!length) return;
  const std::int64_t data_bytes = std::ssize(file) - kLengthBytes - *length;
  require(*length >= 0 && data_bytes >= 0, "the header lies in the file");
  check_header(file.substr(kLengthBytes, *length), data_bytes);
}

/// A line with the size of the data, so that it can be huge, and then the header.
void try_header(std::string_view text) {
  const auto data_bytes = to_number<std::int64_t>(take_line(text));
  if (data_bytes && *data_bytes >= 0) check_header(text, *data_bytes);
}

void try_index(std::string_view json) {
  const auto files = accepted([&] { return safetensors::parse_index(json); });
  if (!files) return;
  for (const auto& [tensor, file] : *files) {
    require(!file.empty() && file.find('\0') == std::string::npos, "open gets the whole file name");
  }
}

}  // namespace
}  // namespace shardwire::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace fuzz = shardwire::fuzz;
  static const fuzz::Cases cases = {
      {"file", fuzz::try_file}, {"header", fuzz::try_header}, {"index", fuzz::try_index}};
  return fuzz::run_case(cases, fuzz::as_text(data, size));
}
