#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "core/concurrency/mailbox.hpp"
#include "datapath/transfer/step.hpp"
#include "net/rpc/message.hpp"
#include "shardwire/report.hpp"

namespace shardwire::datapath {

/// A slot that the owner has filled. It goes back when this is dropped, even if nobody looked.
using BorrowedSlot = std::shared_ptr<const wire::SlotT>;

/// A stage of a step has ended.
struct StepEvent {
  std::uint64_t step = 0;
  transport::Outcome outcome;
  BorrowedSlot borrowed;
  std::vector<std::uint64_t> digests;
  std::optional<Error> slot_refusal;  ///< Why the owner has no slot on its GPU to lend.
  bool had_other_base = false;        ///< A delta has not given the owner's values.
  Clock::time_point at = Clock::now();
};

/// What the steps of one transfer share.
struct StepContext {
  DataPath& data_path;
  std::shared_ptr<Mailbox<StepEvent>> events = std::make_shared<Mailbox<StepEvent>>();
  bool large = false;    ///< The transfer is larger than the caches.
  bool touched = false;  ///< A destination may have been written to.
};

/// A step on its way: packed by the owner, read, checked and unpacked, or as many of those as its
/// route takes. Each stage ends with an event, which the transfer's thread hands back to `advance`.
class ActiveStep : Immovable {
 public:
  /// A step that is Idle waits for the owner to pack, or for the driver: it writes nothing.
  enum class Stage : std::uint8_t { Idle, Reading, Checking, Unpacking };
  /// Runs something that blocks until the owner answers. If it returns false, the batch has been
  /// dropped instead, and this step destroyed.
  using AskOwner = std::function<bool(const std::function<void(const Deadline&)>&)>;

  ActiveStep(StepContext& context, std::uint64_t id, PeerBatch& batch, Step step,
             StagingPool::Slot staging);

  [[nodiscard]] const Step& step() const { return step_; }
  [[nodiscard]] std::int64_t staging_bytes() const;

  void start();
  /// For each of its events. Returns the stage that has ended.
  Stage end_stage() { return std::exchange(stage_, Stage::Idle); }
  /// Starts the stage after one that has succeeded. Returns true if there is none.
  bool advance(Stage ended, StepEvent event, Traffic& traffic, const AskOwner& ask_owner);
  /// Makes it end soon. Returns true if it can no longer write, and its event need not be awaited.
  bool cancel();

 private:
  void or_fall_back(const std::function<void()>& start_stage);
  void request_pack();
  void import_borrowed(const Deadline& deadline);
  void submit(Stage stage, std::vector<transport::Segment> segments);
  void read_data();
  void read_generation();
  void unpack();
  void note_reply();

  StepContext& context_;
  std::uint64_t id_;
  PeerBatch& batch_;
  Step step_;
  const Way& way_ = *step_.way;
  Stage stage_ = Stage::Idle;
  transport::JobId job_ = 0;
  StagingPool::Slot staging_;
  BorrowedSlot borrowed_;
  std::shared_ptr<transport::RemoteMemory> packed_;
  std::shared_ptr<transport::RemoteMemory> lent_word_;
  Block generation_;  ///< Where the borrowed slot's generation is read to.
  wire::Packing packing_ = way_.route.delta ? wire::Packing::Delta : wire::Packing::Plain;
  std::int64_t read_bytes_ = step_.wire_bytes;
  std::optional<std::uint64_t> patched_digest_;  ///< Set if what is read is a delta.
};

}  // namespace shardwire::datapath
