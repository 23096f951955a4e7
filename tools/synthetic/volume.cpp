#include "tools/synthetic/volume.hpp"

#include <sys/prctl.h>

#include <bit>
#include <csignal>
#include <cstring>
#include <iostream>

#include "core/fail.hpp"
#include "core/printable.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "shardwire/volume.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/signals.hpp"
#include "tools/synthetic/codec.hpp"
#include "tools/synthetic/pattern.hpp"
#include "tools/synthetic/plain_streams.hpp"

namespace shardwire::tools {
namespace {

void announce_ready(const VolumeFacts& facts) {
  print(fmt::format("{}\n{}\n", kSyntheticVolumeReady, encode(facts)));
}

/// What plain sockets send in place of the parts, since they cannot read a GPU.
TensorView plain_source(const std::vector<Part>& parts) {
  if (!on_gpu(parts.front())) return parts.front().tensor;
  TensorView block = allocate_tensor({total_bytes(parts)}, DType::UInt8);
  // Untouched pages would all be the one page of zeros.
  std::memset(block.data, 1, block.num_bytes());
  return block;
}

void serve_job(const SyntheticVolumeJob& job) {
  if (job.model.empty()) invalid("the job has no tensor");
  Volume volume(job.registry, {.transport = job.transport});
  std::vector<Part> parts = shard_model(job.model, job.layout, job.rank);
  if (job.memory == SourceMemory::Volume) {
    allocate_parts(parts, std::bind_front(&Volume::empty, volume));
  } else {
    allocate_parts(parts, {}, device_for(job.memory, job.gpu));
  }
  fill_with_pattern(parts);

  const auto start = Clock::now();
  Share share = volume.share(kSyntheticModelName, parts,
                             {.rank = job.rank, .world_size = job.layout.world_size()});
  share.publish(1);
  VolumeFacts facts{.register_nanoseconds = std::chrono::nanoseconds(Clock::now() - start).count(),
                    .pid = ::getpid(),
                    .shards_address = std::bit_cast<std::uint64_t>(parts.front().tensor.data),
                    .nonce = random_id()};
  facts.nonce_address = std::bit_cast<std::uint64_t>(&facts.nonce);

  if (!job.serves_plain_streams) {
    announce_ready(facts);
    wait_for_stop();
    return;
  }
  const TensorView source = plain_source(parts);
  bench::PlainListener listener({net::HostPort::parse(volume.address()).host});
  facts.plain_address = listener.address();
  announce_ready(facts);
  bench::serve_ranges(listener, job.transport.token,
                      std::span(static_cast<const std::byte*>(source.data), total_bytes(parts)));
}

}  // namespace

std::string_view to_string(SourceMemory memory) {
  if (memory == SourceMemory::Volume) return "volume";
  return memory == SourceMemory::Caller ? "caller" : "cuda";
}

SourceMemory parse_memory(std::string_view text) {
  const std::string name = lowercase(trim(text));
  if (name == "volume") return SourceMemory::Volume;
  if (name == "caller") return SourceMemory::Caller;
  if (name == "cuda") return SourceMemory::Cuda;
  invalid("unknown memory '{}'; use volume, caller or cuda", text);
}

Device device_for(SourceMemory memory, std::int64_t gpu) {
  return Device::parse(memory == SourceMemory::Cuda ? fmt::format("cuda:{}", gpu) : "cpu");
}

void run_synthetic_volume() {
  // If the parent has died already, printing to it ends this process instead.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    std::string job;
    std::getline(std::cin, job);
    serve_job(decode<SyntheticVolumeJob>(job));
  } catch (...) {
    // The parent reports it, once for all of its volumes.
    print(printable(current_error().what()) + '\n');
  }
}

}  // namespace shardwire::tools
