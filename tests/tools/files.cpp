#include "tests/tools/files.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <numeric>
#include <sstream>

#include <boost/json/parse.hpp>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/text.hpp"

namespace shardwire::test {
namespace {

std::int64_t product(Shape::const_iterator begin, Shape::const_iterator end) {
  return std::accumulate(begin, end, std::int64_t{1}, std::multiplies{});
}

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "shardwire-test-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) fail_system("make a folder");
  path_ = std::filesystem::canonical(name);
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::vector<std::string> ScratchFolder::names() const {
  std::vector<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator(path_)) {
    found.push_back(entry.path().filename());
  }
  std::ranges::sort(found);
  return found;
}

std::string read_file(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

void write_file(const std::string& path, const std::string& contents) {
  std::filesystem::create_directories(std::filesystem::path(path).parent_path());
  if (!(std::ofstream(path, std::ios::binary) << contents)) fail_system("write " + path);
}

FileTensor random_tensor(const std::string& dtype, std::int64_t element_size, const Shape& shape) {
  static std::uint64_t counter = 0;
  std::string bytes(product(shape.begin(), shape.end()) * element_size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(mix_bits(++counter));
  return {dtype, shape, bytes};
}

FileTensor narrow(const FileTensor& tensor, std::size_t dim, std::int64_t start,
                  std::int64_t stop) {
  FileTensor result{tensor.dtype, tensor.shape};
  result.shape.at(dim) = stop - start;
  if (tensor.bytes.empty()) return result;
  const std::int64_t blocks = product(tensor.shape.begin(), tensor.shape.begin() + dim);
  const std::int64_t block_bytes = std::ssize(tensor.bytes) / blocks;
  const std::int64_t index_bytes = block_bytes / tensor.shape[dim];
  for (std::int64_t block = 0; block < blocks; ++block) {
    result.bytes.append(tensor.bytes, (block * block_bytes) + (start * index_bytes),
                        (stop - start) * index_bytes);
  }
  return result;
}

FileTensors shard_of(FileTensors tensors, std::size_t dim, std::int64_t ranks, std::int64_t rank) {
  for (auto& [name, tensor] : tensors) {
    if (dim >= tensor.shape.size()) continue;
    const std::int64_t size = tensor.shape[dim];
    const std::int64_t chunk = (size + ranks - 1) / ranks;
    tensor = narrow(tensor, dim, std::min(size, rank * chunk), std::min(size, (rank + 1) * chunk));
  }
  return tensors;
}

FileTensors awkward_model() {
  return {{"a.mask", random_tensor("U8", 1, {3, 7})},
          {"b.weight", random_tensor("BF16", 2, {37, 50})},
          {"c.bias", random_tensor("F32", 4, {5})},
          {"d.step", random_tensor("I64", 8, {})},
          {"e.empty", random_tensor("F16", 2, {0, 4})},
          {"f/experts \"é\"", random_tensor("F8_E4M3", 1, {1, 5, 3})}};
}

std::string with_length(const std::string& header) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

std::string encode_safetensors(const FileTensors& tensors) {
  std::ostringstream header;
  std::string data;
  header << R"({"__metadata__": {"format": "pt"})";
  for (const auto& [name, tensor] : tensors) {
    header << ", " << std::quoted(name)
           << fmt::format(R"(: {{"dtype": "{}", "shape": {}, "data_offsets": [{}, {}]}})",
                          tensor.dtype, format_shape(tensor.shape), data.size(),
                          data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  return with_length(header.str() + "}") + data;
}

FileTensors read_safetensors(const std::string& path) {
  const std::string file = read_file(path);
  std::uint64_t length = 0;
  if (file.size() < sizeof length) invalid("{} is missing or too short", path);
  std::memcpy(&length, file.data(), sizeof length);
  const boost::json::value header = boost::json::parse(file.substr(sizeof length, length));

  FileTensors tensors;
  for (const auto& member : header.as_object()) {
    const boost::json::value& entry = member.value();
    FileTensor& tensor = tensors[member.key()];
    tensor.dtype = entry.at("dtype").as_string();
    for (const auto& size : entry.at("shape").as_array()) tensor.shape.push_back(size.as_int64());
    const std::int64_t begin = entry.at("data_offsets").at(0).as_int64();
    const std::int64_t end = entry.at("data_offsets").at(1).as_int64();
    tensor.bytes = file.substr(sizeof length + length + begin, end - begin);
  }
  return tensors;
}

}  // namespace shardwire::test
