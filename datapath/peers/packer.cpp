#include "datapath/peers/packer.hpp"

#include <algorithm>
#include <utility>

#include "datapath/memory/generation.hpp"
#include "gpu/copy.hpp"
#include "layout/host_copy.hpp"

namespace shardwire::datapath {
namespace {

constexpr std::int64_t kSlotsPerReader = 8;
constexpr std::chrono::milliseconds kSlotPatience{1000};

bool touches_gpu(const transport::RequestedCopies& request) {
  return std::ranges::any_of(request.regions,
                             [](const auto& region) { return region->memory().device.is_gpu(); });
}

void gather(const transport::RequestedCopies& request, Region& slot) {
  std::map<const transport::PublishedRegion*, std::shared_lock<std::shared_mutex>> holds;
  std::map<Device, std::vector<gpu::Copy>> on_gpus;
  for (std::size_t i = 0; i < request.copies.size(); ++i) {
    const transport::PublishedRegion* region = request.regions[i].get();
    if (!holds.contains(region)) holds.emplace(region, region->hold());
    const transport::Memory& source = region->memory();
    if (source.device.is_gpu()) {
      on_gpus[source.device].push_back({.source = source.data, .copy = request.copies[i]});
    } else {
      layout::copy_on_host(request.copies[i], source.data, slot.data());
    }
  }
  for (auto& [device, copies] : on_gpus) {
    std::byte* pinned = slot.pinned_on(device);
    for (gpu::Copy& copy : copies) copy.destination = pinned;
    gpu::run_copies(device, copies);
  }
}

}  // namespace

Packer::Packer(const std::shared_ptr<Transports>& transports, std::shared_ptr<net::Reactor> reactor,
               std::int64_t cap_bytes)
    : reactor_(std::move(reactor)), pool_(transports, Access::Published, cap_bytes) {}

void Packer::request(Reader reader, transport::RequestedCopies copies,
                     const net::Responder& responder) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back({reader, std::move(copies), responder});
  serve_waiting();
}

void Packer::release(Reader reader, std::uint64_t generation) {
  const std::lock_guard lock(mutex_);
  const auto loan = loans_.find(generation);
  if (loan == loans_.end() || loan->second.reader != reader) return;
  end_loan(loan);
  serve_waiting();
}

void Packer::forget(Reader reader) {
  const std::lock_guard lock(mutex_);
  std::erase_if(waiting_, [&](const Request& request) { return request.reader == reader; });
  std::erase_if(loans_, [&](const auto& loan) { return loan.second.reader == reader; });
  loan_counts_.erase(reader);
  serve_waiting();
}

StagingPool::Slot Packer::end_loan(Loans::iterator loan) {
  --loan_counts_[loan->second.reader];
  return loans_.extract(loan).mapped().slot;
}

bool Packer::within_budget(Reader reader) {
  return loan_counts_[reader] < kSlotsPerReader;
}

StagingPool::Slot Packer::find_slot(Reader reader) {
  const bool takes_any = within_budget(reader);
  if (StagingPool::Slot slot = takes_any ? pool_.try_take() : nullptr) return slot;
  const auto overdue_since = Clock::now() - kSlotPatience;
  for (auto loan = loans_.begin(); loan != loans_.end() && loan->second.since < overdue_since;
       ++loan) {
    if (takes_any || loan->second.reader == reader) return end_loan(loan);
  }
  return nullptr;
}

void Packer::serve_waiting() {
  for (auto request = waiting_.begin(); request != waiting_.end();) {
    try {
      const StagingPool::Slot slot = find_slot(request->reader);
      if (!slot) {
        if (within_budget(request->reader)) break;
        ++request;
        continue;
      }
      const std::uint64_t generation = ++last_generation_;
      set_generation(slot->data() + kSlotBytes, generation);
      loans_.emplace(generation, Loan{request->reader, slot});
      ++loan_counts_[request->reader];
      // The slot must go back before the pool does, whichever capture is destroyed first.
      const auto work = std::make_shared<std::pair<std::shared_ptr<Packer>, StagingPool::Slot>>(
          shared_from_this(), slot);
      const auto post =
          touches_gpu(request->copies) ? &net::Reactor::post_blocking : &net::Reactor::post;
      std::invoke(post, *reactor_, [work, request = std::move(*request), generation] {
        work->first->fill(request, *work->second, generation);
      });
    } catch (const Error& error) {
      request->responder.fail(error);
    }
    request = waiting_.erase(request);
  }
  if (waiting_.empty() || reclaim_timer_) return;
  reclaim_timer_ =
      std::make_unique<net::Timer>(*reactor_, kSlotPatience / 4, [weak = weak_from_this()] {
        const auto self = weak.lock();
        if (!self) return;
        const std::lock_guard lock(self->mutex_);
        self->reclaim_timer_.reset();
        self->serve_waiting();
      });
}

void Packer::fill(const Request& request, Region& slot, std::uint64_t generation) {
  try {
    gather(request.copies, slot);
  } catch (const Error& error) {
    request.responder.fail(error);
    release(request.reader, generation);
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    if (const auto loan = loans_.find(generation); loan != loans_.end()) {
      loan->second.since = Clock::now();
    }
  }
  request.responder.send({net::encode(wire::SlotT{.region = slot.id(), .generation = generation})});
}

}  // namespace shardwire::datapath
