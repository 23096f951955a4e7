#include "tests/verbs/rig.hpp"

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <span>
#include <stdexcept>

#include "core/random.hpp"
#include "verbs/verbs.hpp"

namespace shardwire::test {
namespace {

constexpr std::byte kPoisonByte{0xa5};

std::span<std::byte> span_of(const Mapping& mapping) {
  return {mapping.data(), static_cast<std::size_t>(mapping.size())};
}

void fill(const Mapping& mapping, std::uint64_t seed) {
  std::ranges::generate(span_of(mapping), [&] { return static_cast<std::byte>(mix_bits(++seed)); });
}

void copy_naively(const std::byte* from, std::byte* to, std::int64_t run_length,
                  std::span<const StridedCopy::Loop> loops) {
  if (loops.empty()) {
    std::copy_n(from, run_length, to);
    return;
  }
  const StridedCopy::Loop& loop = loops.front();
  for (std::int64_t i = 0; i < loop.count; ++i) {
    copy_naively(from + (i * loop.source_stride), to + (i * loop.destination_stride), run_length,
                 loops.subspan(1));
  }
}

}  // namespace

std::vector<std::byte> Buffer::bytes() const {
  return {mapping->data(), mapping->data() + mapping->size()};
}

transport::RegionDescription Buffer::description() const {
  return {.id = 1, .size = mapping->size(), .details = registration->describe()};
}

void Buffer::poison() const {
  std::ranges::fill(span_of(*mapping), kPoisonByte);
}

bool Buffer::poisoned() const {
  return std::ranges::count(span_of(*mapping), kPoisonByte) == mapping->size();
}

Rig::Rig(const Cable& cable)
    : reader(verbs::make_transport(cable.reader)), owner(verbs::make_transport(cable.owner)) {}

Connected connect(transport::Transport& reader, const std::shared_ptr<transport::Transport>& owner,
                  const Deadline& deadline,
                  const std::function<void(const Deadline&)>& before_late_answer) {
  Connected connected;
  const auto handshake = [&](const Bytes& offer) {
    ++*connected.handshakes;
    transport::Accepted accepted = owner->accept(offer);
    connected.owner_state = accepted.state;
    return accepted.answer;
  };
  const auto late = [weak = std::weak_ptr(owner), count = connected.handshakes, before_late_answer](
                        const Bytes& offer, const Deadline& limit) {
    ++*count;
    if (before_late_answer) before_late_answer(limit);
    return std::shared_ptr(weak)->accept(offer).answer;
  };
  connected.channel =
      reader.connect({.address = "owner:1", .late_handshake = late}, handshake, deadline);
  return connected;
}

void Rig::connect(const Deadline& deadline) {
  Connected connected = test::connect(*reader, owner, deadline);
  owner_state = std::move(connected.owner_state);
  channel = std::move(connected.channel);
}

Source Rig::publish(std::int64_t size, transport::Access access) const {
  Source source;
  source.mapping = Mapping::anonymous(size);
  fill(*source.mapping, size);
  source.registration =
      owner->register_memory({.data = source.mapping->data(), .size = size}, access);
  import(source);
  return source;
}

void Rig::import(Source& source) const {
  const std::vector regions{source.description()};
  source.remote = channel->import(regions, Deadline(Seconds(60))).at(0);
}

Buffer Rig::destination(std::int64_t size, transport::Access access) const {
  Buffer buffer{.mapping = Mapping::anonymous(size)};
  buffer.poison();
  buffer.registration =
      reader->register_memory({.data = buffer.mapping->data(), .size = size}, access);
  return buffer;
}

Read Rig::start(const Source& source, const Buffer& target, const std::vector<StridedCopy>& copies,
                bool write) const {
  std::vector<transport::Segment> segments;
  segments.reserve(copies.size());
  for (const StridedCopy& copy : copies) {
    segments.push_back({source.remote.get(), target.registration.get(), copy});
  }
  return start(std::move(segments), write);
}

Read Rig::start(std::vector<transport::Segment> segments, bool write) const {
  // A second call of `done` would throw from the promise, and end the program.
  const auto promise = std::make_shared<std::promise<transport::Outcome>>();
  Read read{.outcome = promise->get_future()};
  read.id = channel->read(
      {.segments = std::move(segments),
       .write = write,
       .done = [promise](transport::Outcome outcome) { promise->set_value(std::move(outcome)); }});
  return read;
}

std::uint64_t Rig::read_exactly(const Source& source, const Buffer& target,
                                const std::vector<StridedCopy>& copies) const {
  target.poison();
  std::vector<std::byte> expected = target.bytes();
  for (const StridedCopy& copy : copies) {
    copy_naively(source.mapping->data() + copy.source_offset,
                 expected.data() + copy.destination_offset, copy.run_length, copy.loops);
  }
  const transport::Outcome outcome = start(source, target, copies).outcome.get();
  if (outcome.error) throw Error(*outcome.error);
  if (target.bytes() != expected) throw std::runtime_error("the destination has wrong bytes");
  return outcome.operations;
}

std::uint64_t Rig::write_exactly(const Source& remote, const Buffer& local,
                                 const std::vector<StridedCopy>& copies) const {
  remote.poison();
  fill(*local.mapping, copies.size());
  std::vector<std::byte> expected = remote.bytes();
  for (StridedCopy copy : copies) {
    for (auto& loop : copy.loops) std::swap(loop.source_stride, loop.destination_stride);
    copy_naively(local.mapping->data() + copy.destination_offset,
                 expected.data() + copy.source_offset, copy.run_length, copy.loops);
  }
  const transport::Outcome outcome = start(remote, local, copies, true).outcome.get();
  if (outcome.error) throw Error(*outcome.error);
  if (remote.bytes() != expected) throw std::runtime_error("the peer's memory has wrong bytes");
  return outcome.operations;
}

Rig connected_rig(const Cable& cable) {
  Rig rig(cable);
  rig.connect();
  return rig;
}

StridedCopy every_other_run(std::int64_t runs, std::int64_t run_length) {
  return {.run_length = run_length, .loops = {{runs, 2 * run_length, run_length}}};
}

std::optional<ErrorCode> code_of(const transport::Outcome& outcome) {
  return outcome.error ? std::optional(outcome.error->code()) : std::nullopt;
}

std::int64_t count_entries(const std::string& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

}  // namespace shardwire::test
