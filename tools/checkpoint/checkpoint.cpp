#include "tools/checkpoint/checkpoint.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "layout/planning/planner.hpp"
#include "layout/run_cursor.hpp"
#include "tools/checkpoint/checkpoint_files.hpp"
#include "tools/checkpoint/safetensors.hpp"
#include "tools/cli/signals.hpp"

namespace shardwire::tools {
namespace {

namespace fs = std::filesystem;
using Tensors = std::map<std::string, Checkpoint::Stored>;

Tensors open_file(const fs::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  try {
    using safetensors::kLengthBytes;
    const std::string start = file->read_text(0, std::min(kLengthBytes, file->size()));
    const std::int64_t length = safetensors::header_length(start, file->size());
    const std::string header = file->read_text(kLengthBytes, length);
    const std::int64_t data_start = kLengthBytes + length;

    Tensors tensors;
    for (const auto& entry : safetensors::parse_header(header, file->size() - data_start)) {
      // An empty tensor's offset is never used, and may be anything.
      const std::int64_t offset = data_start + std::min(entry.offset, file->size());
      tensors[entry.tensor.name] = {entry.tensor, file, offset};
    }
    return tensors;
  } catch (const Error& error) {
    throw in_context(path.string(), error);
  }
}

/// As in transformers, the index only chooses the files. All their tensors count, and of a name
/// that several hold, that of the last file.
Tensors open_indexed(const fs::path& index) {
  std::map<std::string, Tensors> files;
  for (const auto& [name, file] : parse_text_file(index, safetensors::parse_index)) {
    if (!stays_in_folder(file)) {
      invalid("{} puts '{}' in {}, which is outside its folder", index.string(), name, file);
    }
    // Beside the index itself, not its target: a Hugging Face snapshot is a folder of links.
    const auto [opened, is_new] = files.try_emplace(file);
    if (is_new) opened->second = open_file(index.parent_path() / fs::path(file).lexically_normal());
    if (!opened->second.contains(name)) {
      invalid("{} puts '{}' in {}, which does not hold it", index.string(), name, file);
    }
  }
  Tensors tensors;
  for (auto& [file, held] : std::views::reverse(files)) tensors.merge(held);
  return tensors;
}

void read_copy(const InputFile& file, const StridedCopy& copy, std::byte* destination) {
  // A system call for each short contiguous run would cost more than reading across the gaps.
  constexpr std::int64_t kLargestGap = 8 * kKiB;
  constexpr std::int64_t kPieceBytes = 4 * kMiB;
  const bool read_gaps =
      !copy.loops.empty() && copy.loops.back().source_stride - copy.run_length <= kLargestGap;

  std::vector<std::byte> buffer;
  for (layout::RunCursor cursor(copy); !cursor.done();) {
    throw_if_stop_requested();
    StridedCopy piece = cursor.take_span(kPieceBytes, read_gaps ? 1 : 0);
    const layout::Extent extent = layout::extent(piece, layout::Side::Source);
    if (piece.loops.empty()) {
      file.read(extent.begin, std::span(destination + piece.destination_offset, extent.size()));
    } else {
      buffer.resize(extent.size());
      file.read(extent.begin, buffer);
      piece.source_offset -= extent.begin;
      layout::copy_on_host(piece, buffer.data(), destination, layout::Reuse::Later);
    }
  }
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path) {
  for (const fs::path& file : find_checkpoint_files(path)) {
    const bool is_index = lowercase(file.extension().string()) == ".json";
    Tensors added = is_index ? open_indexed(file) : open_file(file);
    tensors_.merge(added);
    if (!added.empty()) {
      invalid("'{}' is in {} and in an earlier file, and no index says which to serve",
              added.begin()->first, file.string());
    }
  }
  if (tensors_.empty()) invalid("{} has no tensors", path.string());
}

Model Checkpoint::model() const {
  Model model;
  for (const auto& [name, stored] : tensors_) model.push_back(stored.tensor);
  return model;
}

void Checkpoint::load(const Part& part) const {
  const auto& [tensor, file, offset] = tensors_.at(part.key);
  const auto unit = static_cast<std::int64_t>(element_size(tensor.dtype));
  const layout::Shard in_file{layout::select(Whole{}, tensor.shape), offset,
                              dense_strides(tensor.shape, unit)};
  const layout::Shard in_memory{layout::select(part.slice, tensor.shape), 0,
                                byte_strides(part.tensor)};
  const std::array sources = {layout::Source{.shard = &in_file}};
  for (const auto& planned : layout::Planner().plan(tensor.shape, unit, in_memory, sources)) {
    read_copy(*file, planned.copy, static_cast<std::byte*>(part.tensor.data));
  }
}

}  // namespace shardwire::tools
