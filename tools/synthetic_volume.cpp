#include "tools/synthetic_volume.hpp"

#include <sys/prctl.h>

#include <csignal>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "core/fail.hpp"
#include "shardwire/volume.hpp"
#include "tools/console.hpp"
#include "tools/pattern.hpp"
#include "tools/signals.hpp"

namespace shardwire::tools {
namespace {

/// Passes each field to `codec`, so that writing and reading cannot disagree on the order.
template <class Codec>
void visit_fields(SyntheticVolumeJob& job, Codec& codec) {
  const auto visit_list = [&](auto& items, const auto& visit_item) {
    std::size_t size = items.size();
    codec(size);
    items.resize(size);
    for (auto& item : items) visit_item(item);
  };
  visit_list(job.model, [&](TensorSpec& tensor) {
    std::string dtype(to_string(tensor.dtype));
    codec(tensor.name);
    codec(dtype);
    tensor.dtype = parse_dtype(dtype);
    visit_list(tensor.shape, codec);
  });
  visit_list(job.transport.transports, codec);
  visit_list(job.transport.devices, codec);
  codec(job.transport.token);
  codec(job.in_volume_memory);
  codec(job.registry);
  codec(job.rank);
}

struct Writer {
  std::ostream& out;

  void operator()(const std::string& text) const { out << std::quoted(text) << '\n'; }
  void operator()(std::integral auto number) const { out << number << '\n'; }
};

struct Reader {
  std::istream& in;

  void operator()(std::string& text) const { check(in >> std::quoted(text)); }
  void operator()(std::integral auto& number) const { check(in >> number); }
  static void check(const std::istream& stream) {
    if (!stream) invalid("the job is malformed; this subcommand is for `demo` and `bench` to run");
  }
};

SyntheticVolumeJob decode(std::istream& in) {
  const Reader reader{in};
  std::string mesh;
  reader(mesh);
  SyntheticVolumeJob job{.layout = layout::MeshLayout::parse(mesh)};
  visit_fields(job, reader);
  return job;
}

void serve(const SyntheticVolumeJob& job) {
  Volume volume(job.registry, {.transport = job.transport});
  std::vector<Part> parts = shard_model(job.model, job.layout, job.rank);
  if (job.in_volume_memory) {
    allocate_parts(parts, std::bind_front(&Volume::empty, volume));
  } else {
    allocate_parts(parts);
  }
  fill_with_pattern(parts);
  Share share = volume.share(kSyntheticModelName, parts,
                             {.rank = job.rank, .world_size = job.layout.world_size()});
  share.publish(1);
  print(fmt::format("{}\n", kSyntheticVolumeReady));
  wait_for_stop();
}

}  // namespace

std::string encode(SyntheticVolumeJob job) {
  std::ostringstream out;
  const Writer writer{out};
  writer(to_string(job.layout));
  visit_fields(job, writer);
  return out.str();
}

void run_synthetic_volume() {
  // If the parent has died already, printing to it ends this process instead.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    serve(decode(std::cin));
  } catch (...) {
    // The parent reports it, once for all of its volumes.
    print(printable(current_error().what()) + '\n');
  }
}

}  // namespace shardwire::tools
