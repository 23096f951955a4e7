#include "endpoint/queue/queue_core.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "endpoint/assisted_write.hpp"
#include "endpoint/open_check.hpp"
#include "endpoint/stream/spinner.hpp"
#include "endpoint/stream/stream.hpp"
#include "gpu/streams.hpp"

namespace shardwire::endpoint {
namespace {

/// A sleeper looks for an interrupt this often.
constexpr std::chrono::milliseconds kLongestSleep{50};

}  // namespace

QueueCore::QueueCore(const std::shared_ptr<EndpointCore>& endpoint,
                     const std::vector<std::shared_ptr<RegionCore>>& local, Remotes remote,
                     const QueueOptions& options)
    : parts_{endpoint, options.timeout, {}, Posts(*endpoint, options)} {
  if (local.empty() || remote.empty()) invalid("a queue needs a local and a remote region");
  parts_.regions.peer = only_peer(remote, endpoint->data_path.address(), "queue");
  parts_.regions.remote = std::move(remote);
  const Inside inside(calls());
  std::vector<std::stop_token> closings;
  for (const auto& region : local) {
    if (&region->endpoint() != endpoint.get()) invalid("a local region is of another endpoint");
    const Window window = region->window();
    const Device user = window.memory ? gpu::user_of(window.memory->data()) : Device{};
    parts_.regions.local.push_back({region, window, user});
    closings.push_back(window.closing);
    calls().follow(region->calls());
  }
  {
    const Call call(calls(), options.timeout);
    connect(call.deadline());
  }
  for (const std::stop_token& closing : closings)
    followed_.emplace_back(closing, [this] { close(); });
}

void QueueCore::connect(const Deadline& deadline) {
  const QueueRegions& regions = parts_.regions;
  datapath::DataPath& data_path = parts_.endpoint->data_path;
  // The transport that reaches the regions' words is the one that a batch would choose.
  const Report words = OpenCheck(data_path, regions.peer, regions.remote).run(deadline);
  transport::Transport& transport = data_path.transports()->find(words.sources.at(0).transport);
  posts_.set_way(std::string(transport.name()), regions.peer.label());
  // Only a batch waits for a GPU's streams, which may use pinned host memory too.
  const bool on_hosts =
      std::ranges::none_of(regions.remote, [](const auto& remote) { return remote->on_gpu; }) &&
      std::ranges::none_of(regions.local, [](const auto& local) { return local.user.is_gpu(); });
  const bool is_two_sided = transport.is_local() || transport.name() == "tcp";
  if (on_hosts && is_two_sided) {
    carrier_ = carry_on_stream(parts_, transport.is_local(), deadline);
  } else {
    carrier_ = carry_on_channel(parts_, is_two_sided ? nullptr : &transport);
  }
}

void QueueCore::refuse_forked_child() const {
  if (this_process() != process_) invalid("the queue was made before a fork; make a new one");
}

QueueCore::Lock QueueCore::enter() {
  refuse_forked_child();
  return Lock(mutex_);
}

std::uint64_t QueueCore::post(bool writes, const Blocks& blocks,
                              std::optional<std::string_view> notify, const CudaStreams& streams) {
  // Connecting may run a signal handler or the log handler, and either may close the queue.
  const Inside inside(calls());
  const Lock lock = enter();
  if (closed_) invalid("the queue is closed");
  if (notify && notify->size() > kMaxPostedNotificationBytes) {
    fail(ErrorCode::LimitExceeded, "a post's notification may have {} bytes, not {}",
         kMaxPostedNotificationBytes, notify->size());
  }
  Post& post = posts_.draft(parts_.regions, blocks, writes);
  post.notifies = notify.has_value();
  post.notification = notify.value_or("");
  post.streams = streams;
  carrier_->prepare();
  const std::uint64_t number = posts_.add();
  carrier_->start();
  update_event_file();
  return number;
}

std::size_t QueueCore::poll(std::span<Completion> completions, Seconds timeout) {
  const Deadline deadline(timeout);
  Lock lock = enter();
  drive(lock, deadline, [this] { return posts_.any_to_take() || !posts_.any_in_progress(); });
  const std::size_t count = posts_.take(completions);
  update_event_file();
  return count;
}

void QueueCore::wait() {
  const Deadline never(Seconds::max());
  Lock lock = enter();
  Completion completion;
  do {
    drive(lock, never, [this] { return posts_.any_to_take() || !posts_.any_in_progress(); });
  } while (posts_.take({&completion, 1}) == 1 && !completion.error);
  update_event_file();
  if (completion.error) throw Error(*completion.error);
}

template <class IsDone>
void QueueCore::drive(Lock& lock, const Deadline& deadline, const IsDone& is_done) {
  Spinner spinner(parts_.endpoint->spin);
  while (true) {
    const bool moved = step();
    if (is_done() || deadline.expired()) return;
    if (moved) spinner.note_progress();
    lock.unlock();
    check_cancelled(deadline);
    const bool stays_awake = moved || spinner.spin();
    lock.lock();
    if (!stays_awake && !is_done()) sleep(lock, deadline);
  }
}

bool QueueCore::step() {
  if (stop_is_wanted_ && stop_is_wanted_.exchange(false)) begin_stopping();
  const bool moved = posts_.any_in_progress() && carrier_->advance();
  if (posts_.any_in_progress() && Clock::now() >= alarm()) {
    if (abandon_at_) carrier_->abandon();
    abandon_at_.reset();
    begin_stopping();
  }
  if (!posts_.any_in_progress()) {
    abandon_at_.reset();
    // Another thread may be waiting for the posts that this one has ended.
    if (sleepers_ > 0) parts_.wake_up->force();
  }
  return moved;
}

void QueueCore::begin_stopping() {
  if (abandon_at_ || !posts_.any_in_progress()) return;
  abandon_at_ = Clock::now() + checked_duration(kStopPatience, "patience");
  carrier_->stop();
}

Clock::time_point QueueCore::alarm() const {
  return abandon_at_.value_or(posts_.due());
}

void QueueCore::sleep(Lock& lock, const Deadline& deadline) {
  parts_.wake_up->arm();
  const std::optional<pollfd> file = carrier_->before_sleep();
  if (!file) return;
  std::array files = {*file, pollfd{.fd = parts_.wake_up->fd(), .events = POLLIN}};
  const auto limit =
      std::min<Clock::duration>({deadline.remaining(), alarm() - Clock::now(), kLongestSleep});
  ++sleepers_;
  lock.unlock();
  sleep_on(files, limit);
  lock.lock();
  --sleepers_;
}

void QueueCore::update_event_file() {
  if (!event_file_) return;
  parts_.wake_up->arm();
  const bool busy = posts_.any_in_progress();
  const std::optional<pollfd> file = busy ? carrier_->before_sleep() : pollfd{.fd = -1};
  if (!file || posts_.any_to_take()) {
    parts_.wake_up->force();
  } else {
    event_file_->watch(*file, busy ? std::optional(alarm()) : std::nullopt);
  }
}

int QueueCore::fd() {
  const Lock lock = enter();
  if (!event_file_) {
    event_file_.emplace(parts_.wake_up->fd());
    update_event_file();
  }
  return event_file_->fd();
}

void QueueCore::stop_and_wait(Lock& lock) {
  const InterruptScope uninterruptible([] { return false; });
  stop_is_wanted_ = true;
  drive(lock, Deadline(Seconds::max()),
        [this, last = posts_.next()] { return posts_.oldest() >= last; });
  update_event_file();
}

void QueueCore::cancel() {
  refuse_forked_child();
  stop_is_wanted_ = true;
  Hold cancelling = parts_.cancels.begin();
  Lock lock(mutex_);
  stop_and_wait(lock);
  cancelling.reset();  // Under the lock, so that whoever has seen its completions can post again.
}

void QueueCore::close() {
  calls().close([this] {
    stop_is_wanted_ = true;
    Lock lock(mutex_);
    closed_ = true;
    stop_and_wait(lock);
    carrier_.reset();
    for (QueueRegions::Local& local : parts_.regions.local) local.window = {};
  });
}

}  // namespace shardwire::endpoint
