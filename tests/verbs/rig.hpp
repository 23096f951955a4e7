#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/mapping.hpp"
#include "transport/transport.hpp"

namespace shardwire::test {

/// The devices of two transports that can reach each other.
struct Cable {
  std::vector<std::string> reader;
  std::vector<std::string> owner;
};

/// Registered memory.
struct Buffer {
  std::shared_ptr<Mapping> mapping;
  std::unique_ptr<transport::Registration> registration;

  [[nodiscard]] std::vector<std::byte> bytes() const;
  [[nodiscard]] transport::RegionDescription description() const;
  /// Gives it the bytes of a new destination again.
  void poison() const;
  [[nodiscard]] bool poisoned() const;
};

/// Published memory, with bytes that differ from place to place, as the reader has imported it.
struct Source : Buffer {
  std::shared_ptr<transport::RemoteMemory> remote;
};

struct Read {
  transport::JobId id = 0;
  std::future<transport::Outcome> outcome;
};

/// A channel, and the owner's end of it.
struct Connected {
  std::shared_ptr<void> owner_state;
  std::shared_ptr<transport::Channel> channel;
  std::shared_ptr<std::atomic<int>> handshakes = std::make_shared<std::atomic<int>>();
};

/// `before_late_answer` runs in each handshake after `connect`, and may wait or throw.
Connected connect(transport::Transport& reader, const std::shared_ptr<transport::Transport>& owner,
                  const Deadline& deadline = Deadline(Seconds(60)),
                  const std::function<void(const Deadline&)>& before_late_answer = {});

/// A reader and an owner in one process.
struct Rig {
  explicit Rig(const Cable& cable);

  /// Replaces the channel.
  void connect(const Deadline& deadline = Deadline(Seconds(60)));
  [[nodiscard]] Source publish(std::int64_t size,
                               transport::Access access = transport::Access::Published) const;
  void import(Source& source) const;
  [[nodiscard]] Buffer destination(std::int64_t size,
                                   transport::Access access = transport::Access::Destination) const;
  [[nodiscard]] Read start(const Source& source, const Buffer& target,
                           const std::vector<StridedCopy>& copies, bool write = false) const;
  [[nodiscard]] Read start(std::vector<transport::Segment> segments, bool write = false) const;
  /// Reads and returns the number of READs. Throws the job's error, or if any byte of `target`
  /// is not what copying byte by byte would make it.
  std::uint64_t read_exactly(const Source& source, const Buffer& target,
                             const std::vector<StridedCopy>& copies) const;
  /// The same for writing `local`, which it fills anew, to `remote`.
  std::uint64_t write_exactly(const Source& remote, const Buffer& local,
                              const std::vector<StridedCopy>& copies) const;

  std::unique_ptr<transport::Transport> reader;
  std::shared_ptr<transport::Transport> owner;
  std::shared_ptr<void> owner_state;
  std::shared_ptr<transport::Channel> channel;
};

/// Connected.
Rig connected_rig(const Cable& cable);

/// Every other run of the source, packed at the destination: one READ a run.
StridedCopy every_other_run(std::int64_t runs, std::int64_t run_length);

std::optional<ErrorCode> code_of(const transport::Outcome& outcome);
/// The entries of a folder such as /proc/self/fd.
std::int64_t count_entries(const std::string& folder);

// Each program that links the shared cases defines these two.
/// None if there is no device to test with. It has one queue pair, so jobs run in order.
std::optional<Cable> prepare_cable();
/// Called after each shared case, once everything is destroyed.
void check_aftermath();

}  // namespace shardwire::test
