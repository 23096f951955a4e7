// Subscriber: the copy that `stage` fills, and its `commit`.
#include <utility>

#include "engine/client/staged_copy.hpp"
#include "engine/client/subscriber.hpp"
#include "gpu/streams.hpp"

namespace shardwire::engine {
namespace {

/// A commit is a pause, and must not wait for a stage that waits for the trainers.
constexpr Seconds kLongestWaitForCalls{1};

}  // namespace

void Subscriber::prepare_copy(StageMemory memory) {
  if (memory > StageMemory::Pinned) invalid("there is no such memory to stage in");
  live_.reader->gpu_parts().check_mapped();
  if (copy_.reader && copy_memory_ == memory) return;
  StagedParts::Rules rules = rules_;
  rules.whole_copy = memory;
  auto reader = std::make_unique<ShareReader>(*client_, name_, options_.strict, rules);
  reader->set_parts(live_.reader->parts());
  if (relay_) relay_->forget_plans();
  copy_ = {std::move(reader)};
  copy_memory_ = memory;
}

Report Subscriber::fill_copy(const Leased& leased) {
  ShareReader& reader = *copy_.reader;
  const RunVersion& wanted = reader.run_version();
  replace_staged({});
  std::optional<std::uint64_t> base = base_of(copy_, wanted, leased.options);
  // After a pull, it is the destinations that a delta can start from.
  if (const auto live = held_ && (!base || *base < held_->version)
                            ? base_of(live_, wanted, leased.options)
                            : std::nullopt;
      live && leased.leases.has_delta_from(*live) &&
      mirrors_live(*reader.staged(), live_.reader->parts())) {
    if (relay_) relay_->retract(leased.deadline);
    copy_from_live(*reader.staged(), live_.reader->parts(), *client_->data_path.network().reactor);
    base = live;
  }
  Report report = read(reader, leased, base, [](std::size_t) {}, leased.options.read);
  report.staging_bytes += reader.staged()->buffer_bytes();
  copy_.base.note(wanted, reader.parts_read());
  return report;
}

std::uint64_t Subscriber::commit(const CudaStreams& streams) {
  const Call call(client_->calls, calls_, kDefaultTimeout);
  try {
    std::optional<TimedMutex::Lock> alone;
    try {
      alone.emplace(call_mutex_, call.deadline().within(kLongestWaitForCalls));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Timeout) throw;
      invalid("a stage or a pull is in progress; wait for it first");
    }
    if (!staged_) invalid("no version is staged; call stage first");
    refresh_parts(call.deadline());
    if (!staged_) invalid("the destinations are others than were staged for; stage again");
    live_.reader->gpu_parts().check_mapped();
    const RunVersion run_version = staged_->run_version;
    write_staged(*staged_, streams, call.deadline());
    live_.base = {};
    if (mirrors_live(*staged_->copy, live_.reader->parts())) {
      live_.base.note(run_version, live_.reader->parts());
    }
    replace_held(run_version);
    replace_staged({});
    return run_version.version;
  } catch (const Error& error) {
    throw in_context(fmt::format("cannot commit '{}'", name_), error);
  }
}

void Subscriber::write_staged(const StagedVersion& staged, const CudaStreams& streams,
                              const Deadline& deadline) {
  const std::vector<Part>& parts = live_.reader->parts();
  if (options_.on_agreed) options_.on_agreed(staged.unread_keys);
  if (options_.before_write) options_.before_write();
  gpu::await_streams(gpus_, streams, deadline);
  begin_commit(*staged.copy, parts);
  replace_held({});
  try {
    copy_to_live(*staged.copy, parts, *client_->data_path.network().reactor, options_.load);
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), true);
  }
}

void Subscriber::replace_staged(std::optional<StagedVersion> staged) {
  const std::lock_guard lock(mutex_);
  staged_.swap(staged);
}

std::optional<std::uint64_t> Subscriber::staged_version() const {
  const std::lock_guard lock(mutex_);
  return staged_ ? std::optional(staged_->run_version.version) : std::nullopt;
}

}  // namespace shardwire::engine
