#include <algorithm>
#include <bit>
#include <utility>

#include "core/printable.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "shardwire/client.hpp"
#include "tools/checkpoint/model.hpp"
#include "tools/checkpoint/packing.hpp"
#include "tools/checkpoint/safetensors.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/machine.hpp"
#include "tools/cli/output_file.hpp"
#include "tools/cli/progress_bar.hpp"
#include "tools/cli/record.hpp"
#include "tools/cli/retry.hpp"
#include "tools/commands/commands.hpp"

namespace shardwire::tools {
namespace {

/// The keys that a name stands for.
struct Matches {
  std::vector<KeyInfo> keys;
  std::size_t prefix_length = 0;  ///< What the file's tensor names leave out.
};

/// The key called `name` if there is one, else all those under "name/".
Matches look_up(Client& client, const GetCommand& command, const Deadline& deadline) {
  const std::string& name = command.name;
  Matches matches{client.list(name, deadline.remaining())};
  if (std::ranges::count(matches.keys, name, &KeyInfo::key) > 0) {
    std::erase_if(matches.keys, [&](const KeyInfo& info) { return info.key != name; });
    const std::size_t slash = name.rfind('/');
    matches.prefix_length = slash == std::string::npos ? 0 : slash + 1;
  } else {
    const std::string prefix = name.ends_with('/') ? name : name + '/';
    std::erase_if(matches.keys, [&](const KeyInfo& info) { return !info.key.starts_with(prefix); });
    matches.prefix_length = prefix.size();
  }

  if (matches.keys.empty()) {
    fail(ErrorCode::KeyNotFound,
         "the registry at {} has no model or key '{}'; `shardwire ls` shows what it has",
         command.registry, name);
  }
  for (const KeyInfo& info : matches.keys) {
    if (!info.missing.empty()) fail(ErrorCode::Incomplete, "{}", info.missing);
  }
  return matches;
}

/// What to read and how the file describes it, in the same order.
struct Download {
  std::vector<Part> parts;
  Model file_tensors;
  std::int64_t whole_bytes = 0;
};

SliceExpression::Resolved resolve_in_elements(const SliceExpression& slice, const KeyInfo& info) {
  if (info.shape.empty()) return slice.resolve(info.shape);
  const auto [box, result_shape] = slice.resolve(shape_in_values(info.shape, info.dtype));
  return {box_in_elements(box, info.dtype), shape_in_elements(result_shape, info.dtype)};
}

Download choose_slices(const GetCommand& command, Matches matches) {
  // Types of wider alignment first, which keeps every tensor in the file aligned.
  std::ranges::stable_sort(matches.keys, std::greater{}, [](const KeyInfo& info) {
    return std::countr_zero(element_size(info.dtype));
  });
  Download download;
  for (const KeyInfo& info : matches.keys) {
    Part& part = download.parts.emplace_back();
    std::optional<Shape> shape_in_file;
    try {
      if (command.slice) {
        auto [box, result_shape] = resolve_in_elements(*command.slice, info);
        part.slice = std::move(box);
        shape_in_file = std::move(result_shape);
      } else if (command.layout) {
        check_cuts(*command.layout, command.rank, info.shape, info.dtype);
        part.slice = command.layout->slice(command.rank, info.shape.size());
      }
      part.tensor.shape = local_shape(part.slice, info.shape);
    } catch (const Error& error) {
      throw in_context(info.key, error);
    }
    part.key = info.key;
    part.global_shape = info.shape;
    part.tensor.dtype = info.dtype;
    download.file_tensors.push_back({info.key.substr(matches.prefix_length), info.dtype,
                                     shape_in_file.value_or(part.tensor.shape)});
    download.whole_bytes += count_bytes(info.shape, info.dtype);
  }
  return download;
}

Report read(Client& client, const std::vector<Part>& parts, bool verify, const Deadline& deadline) {
  ProgressBar progress("reading");
  return client.get_batch(
      parts, {.timeout = deadline.remaining(), .progress = progress.callback(), .verify = verify});
}

void write(OutputFile& file, const std::string& header, const std::vector<Part>& parts) {
  ProgressBar progress("writing");
  const std::int64_t total = total_bytes(parts);
  std::int64_t written = 0;
  file.write(std::as_bytes(std::span(header)));
  for (const Part& part : parts) {
    progress.update(written, total);
    file.write(std::span(static_cast<const std::byte*>(part.tensor.data), part.tensor.num_bytes()));
    written += part.tensor.num_bytes();
  }
  file.commit();
}

void summarise(const GetCommand& command, const Download& download, const Report& report) {
  if (command.json) {
    Record()
        .add_traffic(report)
        .add("version", report.version)
        .add("failovers", report.failovers)
        .add("tensors", download.parts.size())
        .add("whole_bytes", download.whole_bytes)
        .add("plan_seconds", report.plan_seconds.count())
        .add("transfer_seconds", report.transfer_seconds.count())
        .print();
    return;
  }
  print(fmt::format("{}\nwrote {}: {} at version {}, {} of {}, read in {}\n", explain(report),
                    printable(command.output.string()), counted(download.parts.size(), "tensor"),
                    report.version, format_bytes(report.useful_bytes),
                    format_bytes(download.whole_bytes), format_time(report.transfer_seconds)));
}

}  // namespace

void execute(const GetCommand& command) {
  // First, so that a path that cannot be written costs no transfer.
  OutputFile file(command.output);
  const Deadline deadline(command.timeout.value_or(kDefaultTimeout));

  std::optional<Client> client;
  Matches matches = retry_until_present(command.timeout, [&] {
    if (!client) client.emplace(command.registry, ClientOptions{command.transport, command.method});
    return look_up(*client, command, deadline);
  });
  Download download = choose_slices(command, std::move(matches));
  const std::string header = safetensors::make_header(download.file_tensors);

  check_memory_fits(total_bytes(download.parts),
                    "without a finer --layout or --slice, the tensors");
  allocate_parts(download.parts);
  const Report report = read(*client, download.parts, command.verify, deadline);
  write(file, header, download.parts);
  summarise(command, download, report);
}

}  // namespace shardwire::tools
