#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>
#include <unordered_map>

#include "datapath/memory/staging.hpp"
#include "datapath/peers/slot_filling.hpp"
#include "net/rpc/connection.hpp"
#include "transport/copy_list.hpp"

namespace shardwire::datapath {

/// The owner's half of the pack method: gathers runs into staging slots and lends those to readers.
///
/// A reader that keeps a slot too long while others wait loses it. The slot's generation changes
/// first, so that reader finds out.
///
/// It keeps the lists of what to gather, already checked, so that a later pull need not send them.
class Packer : public std::enable_shared_from_this<Packer>, Immovable {
 public:
  using Reader = const net::Session*;

  Packer(const std::shared_ptr<Transports>& transports, std::shared_ptr<net::Reactor> reactor,
         std::int64_t cap_bytes);

  void request(Reader reader, const wire::CopyListT& list, const net::Responder& responder);
  [[nodiscard]] ChangeTable& changes() { return changes_; }
  void forget_lists(Reader reader, std::uint64_t batch);
  void release(Reader reader, std::uint64_t generation);
  void forget(Reader reader);
  void release_idle() { pool_.release_idle(); }
  [[nodiscard]] std::size_t kept_lists() const;
  [[nodiscard]] std::int64_t reserved_bytes() const { return pool_.reserved_bytes(); }

 private:
  using List = std::shared_ptr<const transport::RequestedCopies>;
  using ListKey = std::tuple<Reader, std::uint64_t, std::uint32_t>;  ///< With batch and step.
  struct Request {
    Reader reader;
    List copies;
    bool is_kept;
    SlotOrder order;
    Device device;  ///< Of the slot.
    net::Responder responder;
  };
  struct Loan {
    Reader reader;
    StagingPool::Slot slot;
    Clock::time_point since = Clock::time_point::max();  ///< The maximum while it is being filled.
  };

  using Loans = std::map<std::uint64_t, Loan>;  ///< By generation, so the oldest comes first.

  void erase_lists(const ListKey& first, const ListKey& last);
  void serve_waiting();
  [[nodiscard]] bool within_budget(Reader reader);
  StagingPool::Slot find_slot(Reader reader, Device device);
  void grow_on_gpu(Device device);
  StagingPool::Slot end_loan(Loans::iterator loan);
  void fill(const Request& request, StagingPool::Slot slot, std::uint64_t generation);

  std::shared_ptr<net::Reactor> reactor_;
  std::shared_ptr<const transport::RegionTable> regions_;
  StagingPool pool_;
  ChangeTable changes_;
  mutable std::mutex mutex_;
  std::uint64_t last_generation_ = 0;
  std::map<ListKey, List> lists_;
  std::size_t kept_size_ = 0;
  Loans loans_;
  std::unordered_map<Reader, std::int64_t> loan_counts_;
  std::list<Request> waiting_;
  std::set<Device> growing_;
  std::unique_ptr<net::Timer> reclaim_timer_;
};

}  // namespace shardwire::datapath
