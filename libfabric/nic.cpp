#include "libfabric/nic.hpp"

#include <poll.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "core/concurrency/thread.hpp"

namespace shardwire::libfabric {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr std::int64_t kProbeBytes = 8;
/// How long an idle thread polls before it sleeps: about the cost of a sleep.
constexpr microseconds kSpin{50};
/// Where no event would wake it, it naps for an eighth of the time that it has been idle, up to:
constexpr milliseconds kLongestBusyNap{1};
constexpr milliseconds kLongestIdleNap{20};

}  // namespace

Nic::Nic(std::uint32_t number, Provider provider, Info info)
    : number_(number),
      domain_(provider, std::move(info)),
      probe_page_(Mapping::anonymous(2 * kProbeBytes)),
      probe_memory_({probe_page_->data(), 2 * kProbeBytes}),
      probe_region_(domain_.register_memory(probe_memory_.memory(), transport::Access::Both)),
      thread_(start_thread("shardwire-ofi", [this] { run(); })) {}

Nic::~Nic() {
  inbox_->post([this] { stopping_ = true; });
  thread_.join();
}

wire::KeyT Nic::key_of(const MemoryRegion& region) const {
  return {.nic = number_, .key = fi_mr_key(region.handle.get()), .address = region.address};
}

QueuedJob Nic::probe(PeerHandle peer, const wire::KeyT& source) const {
  return {.job = {.segments = {{nullptr, &probe_memory_, {0, kProbeBytes, kProbeBytes}}}},
          .targets = {{std::move(peer), source.key, source.address,
                       fi_mr_desc(probe_region_.handle.get())}},
          .is_probe = true};
}

std::shared_ptr<ReadQueue> Nic::read_queue() {
  if (!reading_ || reading_->endpoint() == nullptr) reading_ = std::make_shared<ReadQueue>(domain_);
  return reading_;
}

std::shared_ptr<Endpoint> Nic::serving_endpoint() {
  if (serving_.empty() || domain_.emulates_reads()) {
    serving_.push_back(std::make_shared<Endpoint>(domain_));
  }
  return serving_.back();
}

void Nic::drop_unused() {
  std::erase_if(serving_, [](const auto& endpoint) { return endpoint.use_count() == 1; });
  for (const auto& endpoint : serving_) endpoint->remove_unused();
}

void Nic::run() {
  Clock::time_point last_active = Clock::now();
  while (!stopping_) {
    const bool had_tasks = inbox_->run_tasks();
    const bool active = poll_all() || had_tasks;
    const Clock::duration idle = Clock::now() - last_active;
    if (active || (idle >= kSpin && sleep(idle))) last_active = Clock::now();
  }
  reading_.reset();
  serving_.clear();
}

bool Nic::poll_all() {
  for (const auto& endpoint : serving_) endpoint->poll([](void*, const std::string&) {});
  const bool active = reading_ && reading_->endpoint() != nullptr && reading_->advance();
  if (reading_ && reading_->endpoint() == nullptr) reading_.reset();
  return active;
}

bool Nic::sleep(Clock::duration idle) {
  std::vector<pollfd> watched = {{inbox_->wakeup().fd(), POLLIN}};
  std::optional<Clock::duration> limit;
  const auto wake_within = [&](Clock::duration time) {
    limit = std::min(limit.value_or(time), time);
  };
  const auto nap_up_to = [&](Clock::duration longest) { wake_within(std::min(idle / 8, longest)); };
  for (const auto& endpoint : serving_) {
    if (!endpoint->may_sleep()) return false;
    watched.push_back({endpoint->events(), POLLIN});
    if (endpoint->events() < 0 && domain_.needs_progress()) {
      nap_up_to(domain_.emulates_reads() ? kLongestBusyNap : kLongestIdleNap);
    }
  }
  if (reading_) {
    const Endpoint& endpoint = *reading_->endpoint();
    if (!endpoint.may_sleep()) return false;
    watched.push_back({endpoint.events(), POLLIN});
    if (reading_->has_jobs()) {
      // Jobs also end by the clock, and when another thread breaks their channel.
      wake_within(kLongestIdleNap);
      if (endpoint.events() < 0 || reading_->must_retry()) nap_up_to(kLongestBusyNap);
    }
  }
  const timespec timeout{0, std::chrono::nanoseconds(limit.value_or(kSpin)).count()};
  const int ready = ::ppoll(watched.data(), watched.size(), limit ? &timeout : nullptr, nullptr);
  if (watched.front().revents != 0) inbox_->wakeup().clear();
  return ready > 0;
}

}  // namespace shardwire::libfabric
