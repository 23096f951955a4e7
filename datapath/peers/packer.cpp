#include "datapath/peers/packer.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "datapath/memory/generation.hpp"

namespace shardwire::datapath {
namespace {

constexpr std::int64_t kSlotsPerReader = 8;
constexpr std::chrono::milliseconds kSlotPatience{1000};

/// In items, for all readers together: at most 128 MiB. Past it, readers send their lists again.
constexpr std::size_t kMostKept = 1 << 22;

std::size_t kept_size_of(const transport::RequestedCopies& list) {
  return 8 + std::max(list.items.size(), list.regions.size()) + (4 * list.patterns.size());
}

Device slot_device(const transport::RequestedCopies& list, const wire::CopyListT& asked) {
  if (!asked.on_gpu) {
    if (list.bytes > kSlotBytes) invalid("a slot on the host cannot hold {} bytes", list.bytes);
    return {};
  }
  const Device device = gpu_of_all(list);
  if (!device.is_gpu() || asked.packing != wire::Packing::Plain) {
    invalid("a slot on a GPU takes only plain copies from that GPU");
  }
  return device;
}

}  // namespace

Packer::Packer(const std::shared_ptr<Transports>& transports, std::shared_ptr<net::Reactor> reactor,
               std::int64_t cap_bytes)
    : reactor_(std::move(reactor)),
      regions_(transports->published),
      pool_(transports, Access::Published, cap_bytes) {}

void Packer::request(Reader reader, const wire::CopyListT& list, const net::Responder& responder) {
  List copies;
  if (list.batch == 0 || !list.items.empty()) {
    copies = std::make_shared<transport::RequestedCopies>(
        transport::check_request(list, *regions_, list.on_gpu ? kGpuSlotBytes : kSlotBytes));
  }
  SlotOrder order{list.packing, changes_.find(list.changes), list.bases};
  // Changes end with their version, and the reader will find its lease gone.
  if (order.bases > (order.changes ? order.changes->bases().size() : 0)) {
    order.packing = wire::Packing::Digested;
  }
  const std::lock_guard lock(mutex_);
  const ListKey key(reader, list.batch, list.step);
  auto kept = lists_.find(key);
  if (kept == lists_.end()) {
    if (!copies) invalid("no list of copies is kept for this step");
    if (list.batch != 0 && kept_size_ + kept_size_of(*copies) <= kMostKept) {
      kept_size_ += kept_size_of(*copies);
      kept = lists_.emplace(key, copies).first;
    }
  }
  if (!copies) copies = kept->second;
  const Device device = slot_device(*copies, list);
  waiting_.push_back({reader, copies, kept != lists_.end(), order, device, responder});
  serve_waiting();
}

void Packer::erase_lists(const ListKey& first, const ListKey& last) {
  const auto end = lists_.upper_bound(last);
  for (auto list = lists_.lower_bound(first); list != end; list = lists_.erase(list)) {
    kept_size_ -= kept_size_of(*list->second);
  }
}

void Packer::forget_lists(Reader reader, std::uint64_t batch) {
  const std::lock_guard lock(mutex_);
  erase_lists({reader, batch, 0}, {reader, batch, UINT32_MAX});
}

std::size_t Packer::kept_lists() const {
  const std::lock_guard lock(mutex_);
  return lists_.size();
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
  erase_lists({reader, 0, 0}, {reader, UINT64_MAX, UINT32_MAX});
  serve_waiting();
}

StagingPool::Slot Packer::end_loan(Loans::iterator loan) {
  --loan_counts_[loan->second.reader];
  return loans_.extract(loan).mapped().slot;
}

bool Packer::within_budget(Reader reader) {
  return loan_counts_[reader] < kSlotsPerReader;
}

StagingPool::Slot Packer::find_slot(Reader reader, Device device) {
  const bool takes_any = within_budget(reader);
  if (takes_any) {
    if (auto slot = device.is_gpu() ? pool_.take_idle(device) : pool_.try_take(device)) return slot;
    if (device.is_gpu() && pool_.may_grow(device)) {
      grow_on_gpu(device);
      return nullptr;
    }
  }
  const auto overdue_since = Clock::now() - kSlotPatience;
  for (auto loan = loans_.begin(); loan != loans_.end() && loan->second.since < overdue_since;
       ++loan) {
    if (loan->second.slot->region->device() != device) continue;
    if (takes_any || loan->second.reader == reader) return end_loan(loan);
  }
  return nullptr;
}

/// The driver may take long, and this thread must go on answering.
void Packer::grow_on_gpu(Device device) {
  if (!growing_.insert(device).second) return;
  reactor_->post_blocking([self = shared_from_this(), device] {
    std::optional<Error> failure;
    try {
      self->pool_.grow(device);
    } catch (...) {
      failure = current_error();
    }
    const std::lock_guard lock(self->mutex_);
    self->growing_.erase(device);
    std::erase_if(self->waiting_, [&](const Request& request) {
      if (!failure || request.device != device) return false;
      request.responder.fail(*failure);
      return true;
    });
    self->serve_waiting();
  });
}

void Packer::serve_waiting() {
  std::set<Device> exhausted;
  for (auto request = waiting_.begin(); request != waiting_.end();) {
    try {
      const StagingPool::Slot slot = exhausted.contains(request->device)
                                         ? nullptr
                                         : find_slot(request->reader, request->device);
      if (!slot) {
        if (within_budget(request->reader)) exhausted.insert(request->device);
        ++request;
        continue;
      }
      const std::uint64_t generation = ++last_generation_;
      set_generation(slot->generation.data(), generation);
      loans_.emplace(generation, Loan{request->reader, slot});
      ++loan_counts_[request->reader];
      // The slot must go back before the pool does, whichever capture is destroyed first.
      const auto work = std::make_shared<std::pair<std::shared_ptr<Packer>, StagingPool::Slot>>(
          shared_from_this(), slot);
      const auto post =
          request->copies->on_gpu ? &net::Reactor::post_blocking : &net::Reactor::post;
      std::invoke(post, *reactor_, [work, request = std::move(*request), generation] {
        work->first->fill(request, std::move(work->second), generation);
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

void Packer::fill(const Request& request, StagingPool::Slot slot, std::uint64_t generation) {
  const RegionId region = slot->region->id();
  const Place word{slot->generation.region->id(), slot->generation.offset};
  wire::SlotT filled;
  try {
    // Let go before the reply, or the reader's release might find the slot still in use.
    filled = fill_slot(*request.copies, request.order, *std::exchange(slot, nullptr)->region);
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
  filled.region = region;
  filled.generation = generation;
  filled.word_region = word.region;
  filled.word_offset = word.offset;
  filled.list_is_kept = request.is_kept;
  request.responder.send({net::encode(filled)});
}

}  // namespace shardwire::datapath
