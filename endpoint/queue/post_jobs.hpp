#pragma once

#include <deque>
#include <vector>

#include "endpoint/queue/carrier.hpp"
#include "endpoint/queue/tally.hpp"

namespace shardwire::endpoint {

/// The one-sided jobs of one post at a time. It keeps their memory for the next post, so that it
/// allocates only for one that is larger than any before.
class PostJobs : Immovable {
 public:
  PostJobs(QueueParts& queue, transport::Transport* one_sided)
      : queue_(queue), transport_(one_sided), tally_(queue.wake_up) {}

  /// These wait for the peer only the first time, and after a failure. They return false if the
  /// channel cannot carry the post's blocks, or its notification.
  bool prepare_blocks(const Post& post);
  bool prepare_message(const Post& post);

  /// Whether the notification can go in the same job as the blocks.
  [[nodiscard]] bool is_small(const Post& post) const;
  /// `polled` is as in `transport::Job`.
  void start_blocks(const Post& post, bool with_message, bool polled);
  void start_message(const Post& post);
  void start_reading_room();

  void poll() const;
  void stop_polling() const;
  void cancel() const;
  [[nodiscard]] bool have_ended() const { return tally_.is_complete(); }

  // These are for when the jobs have ended.
  /// Also that of a region which turns out to be closed.
  std::optional<Error> take_error();
  /// The free bytes among the owner's notifications, if a job has read them.
  std::optional<std::int64_t> take_room() { return std::exchange(room_, std::nullopt); }
  /// Lets go of the peer's memory.
  void release();

 private:
  /// A remote region that the post names.
  struct Remote {
    std::uint64_t index = 0;
    std::shared_ptr<transport::RemoteMemory> memory;
    std::shared_ptr<transport::RemoteMemory> word;
  };

  /// Connects if need be. Null if the link does not reach it.
  std::shared_ptr<transport::RemoteMemory> import(transport::RegionId region);
  transport::Job& add_job();
  void add_word(transport::Job& job, const transport::RemoteMemory& memory, std::int64_t there,
                std::int64_t here) const;
  void add_message(transport::Job& job, const Post& post, std::uint64_t region) const;
  void start_jobs(std::size_t first, bool polled);
  [[nodiscard]] bool regions_are_open() const;

  QueueParts& queue_;
  transport::Transport* transport_;
  Tally tally_;
  std::shared_ptr<datapath::Peer> peer_;
  std::shared_ptr<datapath::Link> link_;
  std::vector<Remote> remotes_;  ///< By their indices.
  std::shared_ptr<transport::RemoteMemory> room_word_;
  datapath::Block scratch_;  ///< The message, the room, and a word for each of `remotes_`.
  const transport::Registration* scratch_keys_ = nullptr;
  std::vector<const transport::Registration*> local_keys_;  ///< Of the regions that the post names.
  /// The first `job_count_` are this post's. Each gets its segments back when it ends.
  std::deque<transport::Job> jobs_;
  std::size_t job_count_ = 0;
  std::vector<transport::JobId> ids_;
  bool checks_words_ = false;
  bool may_have_notified_ = false;
  std::optional<std::int64_t> room_;
};

}  // namespace shardwire::endpoint
