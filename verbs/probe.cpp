#include "verbs/probe.hpp"

#include <endian.h>

#include <cstring>
#include <set>
#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "core/immovable.hpp"

namespace shardwire::verbs {
namespace {

constexpr std::int64_t kWordBytes = sizeof(std::uint64_t);

std::set<const Device*> devices_of(std::span<const std::shared_ptr<Lane>> lanes) {
  std::set<const Device*> devices;
  for (const auto& lane : lanes) devices.insert(&lane->device());
  return devices;
}

/// One READ on each lane. None is in flight once this is destroyed.
class Probes : Immovable {
 public:
  Probes(const Hardware& hardware, const Answer& answer,
         std::span<const std::shared_ptr<Lane>> lanes)
      : lanes_(lanes),
        expected_(htole64(answer.owner)),
        source_(0, kWordBytes, transport::kVerbsLink, answer.probe, answer.ports),
        destination_(Mapping::anonymous(std::ssize(lanes) * kWordBytes)),
        pinned_(hardware, 0, {.data = destination_->data(), .size = destination_->size()},
                transport::Access::Destination, devices_of(lanes)),
        in_flight_(lanes.size()),
        failures_(lanes.size(), "a READ got no answer") {}

  ~Probes() {
    for (std::size_t i = 0; i < lanes_.size(); ++i) {
      if (in_flight_[i]) lanes_[i]->abandon("the probe was given up");
    }
    for (; pending_ > 0; --pending_) results_->pop_uninterruptibly();
  }

  void start(std::size_t lane) {
    if (pinned_.keyed(lanes_[lane]->rules().local_device) != Keyed::Yes) {
      failures_[lane] = "the device registers no memory";
      return;
    }
    const StridedCopy copy{.destination_offset = static_cast<std::int64_t>(lane) * kWordBytes,
                           .run_length = kWordBytes};
    lanes_[lane]->read(0,
                       {.segments = {{.source = &source_, .destination = &pinned_, .copy = copy}},
                        .done = [results = results_, lane](transport::Outcome outcome) {
                          results->push({lane, std::move(outcome)});
                        }});
    in_flight_[lane] = true;
    ++pending_;
  }

  std::vector<std::optional<std::string>> collect(const Deadline& deadline) {
    while (pending_ > 0) {
      const auto result = results_->try_pop(deadline);
      if (!result) break;
      const auto& [lane, outcome] = *result;
      in_flight_[lane] = false;
      --pending_;
      failures_[lane] = failure_of(lane, outcome);
    }
    return failures_;
  }

 private:
  using Results = Mailbox<std::pair<std::size_t, transport::Outcome>>;

  [[nodiscard]] std::optional<std::string> failure_of(std::size_t lane,
                                                      const transport::Outcome& outcome) const {
    if (outcome.error) return outcome.error->what();
    if (std::memcmp(destination_->data() + (lane * kWordBytes), &expected_, kWordBytes) != 0) {
      return "a READ returned wrong bytes";
    }
    return std::nullopt;
  }

  std::span<const std::shared_ptr<Lane>> lanes_;
  std::uint64_t expected_;
  PeerMemory source_;
  std::shared_ptr<Mapping> destination_;
  PinnedMemory pinned_;
  std::shared_ptr<Results> results_ = std::make_shared<Results>();
  std::vector<bool> in_flight_;
  std::size_t pending_ = 0;
  std::vector<std::optional<std::string>> failures_;
};

std::shared_ptr<Mapping> page_holding(std::uint64_t value) {
  auto page = Mapping::anonymous(kWordBytes);
  const std::uint64_t word = htole64(value);
  std::memcpy(page->data(), &word, sizeof word);
  return page;
}

}  // namespace

ProbeTarget::ProbeTarget(const Hardware& hardware, std::uint64_t owner)
    : page_(page_holding(owner)),
      pinned_(hardware, owner, {.data = page_->data(), .size = kWordBytes},
              transport::Access::Published) {}

std::vector<std::optional<std::string>> probe(const Hardware& hardware, const Answer& answer,
                                              std::span<const std::shared_ptr<Lane>> lanes,
                                              Seconds timeout, const Deadline& deadline) {
  if (lanes.empty()) return {};
  std::optional<Probes> probes;
  try {
    probes.emplace(hardware, answer, lanes);
  } catch (const Error& error) {
    // These lanes' devices have failed, and others may work.
    if (error.code() != ErrorCode::System) throw;
    return std::vector<std::optional<std::string>>(lanes.size(), error.what());
  }
  for (std::size_t lane = 0; lane < lanes.size(); ++lane) probes->start(lane);
  return probes->collect(deadline.within(timeout));
}

}  // namespace shardwire::verbs
