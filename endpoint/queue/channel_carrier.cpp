#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "datapath/memory/generation.hpp"
#include "endpoint/assisted_write.hpp"
#include "endpoint/batch_core.hpp"
#include "endpoint/open_check.hpp"
#include "endpoint/queue/carrier.hpp"

namespace shardwire::endpoint {
namespace {

/// What other threads tell of one post. They may outlive the carrier.
class PostTally {
 public:
  explicit PostTally(std::shared_ptr<WakeUp> wake_up) : wake_up_(std::move(wake_up)) {}

  void expect(std::size_t reports) { unreported_ = reports; }
  void report(const std::optional<Error>& error) {
    if (error) {
      const std::lock_guard lock(mutex_);
      // A job that fails takes others with it, whose errors say less.
      if (!error_ || error_->code() == ErrorCode::PeerLost) error_ = error;
    }
    if (--unreported_ == 0) wake_up_->ring();
  }
  [[nodiscard]] bool is_complete() const { return unreported_ == 0; }
  /// Once it is complete.
  [[nodiscard]] const std::optional<Error>& error() const { return error_; }

  std::atomic<bool> stopped = false;

 private:
  std::shared_ptr<WakeUp> wake_up_;
  std::atomic<std::size_t> unreported_ = 0;
  std::mutex mutex_;
  std::optional<Error> error_;
};

class ChannelCarrier final : public Carrier {
 public:
  ChannelCarrier(QueueParts& queue, transport::Transport* one_sided)
      : queue_(queue),
        posts_(queue.posts),
        data_path_(queue.endpoint->data_path),
        transport_(one_sided),
        slots_(posts_.depth()),
        moving_(posts_.next()) {}

  void start() override {
    const std::uint64_t number = posts_.next() - 1;
    Post& post = posts_[number];
    Slot& slot = slots_[posts_.slot_of(number)];
    slot.tally = std::make_shared<PostTally>(queue_.wake_up);
    slot.touched = false;
    slot.error.reset();
    try {
      if (stopping_) throw cancelled_post_error(false);
      if (post.bytes > 0 && !start_jobs(post, slot)) start_batch(post, slot);
    } catch (...) {
      slot.tally->expect(1);
      slot.tally->report(current_error());
    }
    finish_moves();
  }

  bool advance() override {
    if (moving_ != posts_.next()) {
      if (const auto& link = slot(moving_).link) link->channel->poll();
    }
    bool moved = finish_moves();
    for (; posts_.oldest() != moving_ && slot(posts_.oldest()).tally->is_complete(); moved = true) {
      const Slot& oldest = slot(posts_.oldest());
      end_oldest(oldest.error ? oldest.error : oldest.tally->error());
    }
    return moved;
  }

  void stop() override {
    stopping_ = posts_.any_in_progress();
    for (std::uint64_t number = moving_; number != posts_.next(); ++number) {
      slot(number).tally->stopped = true;
      for (const transport::JobId job : slot(number).jobs) slot(number).link->channel->cancel(job);
    }
  }

  // Jobs and batches end by themselves, and until then may write.
  void abandon() override {
    for (advance(); posts_.oldest() != moving_; advance()) {
      end_oldest(make_error(ErrorCode::PeerLost,
                            "{} does not answer; it may yet get the notification",
                            queue_.regions.peer.label()));
    }
  }

  std::optional<pollfd> before_sleep() override {
    const bool can_end = posts_.oldest() != moving_ && slot(posts_.oldest()).tally->is_complete();
    const bool has_moved = moving_ != posts_.next() && slot(moving_).tally->is_complete();
    if (can_end || has_moved) return std::nullopt;
    return pollfd{.fd = -1};
  }

 private:
  struct Slot {
    std::shared_ptr<PostTally> tally;  ///< Of the data, and then of the notification.
    std::optional<Error> error;        ///< Of the data.
    bool touched = false;
    // While one-sided jobs run:
    std::shared_ptr<datapath::Link> link;
    std::vector<datapath::Import> imports;  ///< For each of `regions`, its memory and its word's.
    std::vector<std::uint64_t> regions;     ///< The remote ones that the post names, in order.
    std::vector<transport::JobId> jobs;
    datapath::Block words;
  };

  Slot& slot(std::uint64_t number) { return slots_[posts_.slot_of(number)]; }

  /// False if the channel cannot carry the post as it is.
  bool start_jobs(const Post& post, Slot& slot) {
    const auto needs_batch = [&](const Post::LocalPlace& place) {
      const QueueRegions::Local& local = queue_.regions.local[place.region];
      return local.user.is_gpu() || (post.writes && local.core->constant());
    };
    if (transport_ == nullptr || std::ranges::any_of(post.local, needs_batch)) return false;
    std::vector<transport::Job> jobs;
    try {
      if (import_regions(post, slot)) jobs = cut_into_jobs(post, slot);
    } catch (const Error& error) {
      if (!transport::is_transport_failure(error)) throw;
    }
    if (jobs.empty()) {
      let_go(slot);
      return false;
    }
    slot.touched = true;
    slot.jobs.reserve(jobs.size());
    slot.tally->expect(jobs.size());
    for (transport::Job& job : jobs) {
      job.done = [tally = slot.tally](const transport::Outcome& end) { tally->report(end.error); };
      slot.jobs.push_back(slot.link->channel->read(std::move(job)));
    }
    return true;
  }

  bool import_regions(const Post& post, Slot& slot) {
    for (const RemoteRange& range : post.remote) {
      if (slot.regions.empty() || slot.regions.back() != range.region) {
        slot.regions.push_back(range.region);
      }
    }
    std::ranges::sort(slot.regions);
    slot.regions.erase(std::unique(slot.regions.begin(), slot.regions.end()), slot.regions.end());
    std::vector<transport::RegionId> ids;
    for (const std::uint64_t index : slot.regions) {
      const Descriptor& remote = *queue_.regions.remote[index];
      if (remote.on_gpu) return false;
      ids.insert(ids.end(), {remote.region, remote.word_region});
    }
    // These wait for the peer only the first time, and after a failure.
    const CancellableCall call(queue_.calls, queue_.cancels, queue_.timeout);
    const auto peer = data_path_.peer(queue_.regions.peer);
    if (peer->recent_refusal(*transport_)) return false;
    slot.link = peer->link(*transport_, call.deadline());
    for (const transport::RegionId id : ids) {
      slot.imports.push_back(peer->import(*slot.link, {&id, 1}, call.deadline()).front());
    }
    for (std::size_t i = 0; i < slot.regions.size(); ++i) {
      const Descriptor& remote = *queue_.regions.remote[slot.regions[i]];
      const auto& memory = slot.imports[2 * i].memory;
      const auto& word = slot.imports[(2 * i) + 1].memory;
      if (!memory || !word || !memory->model().readable || !word->model().readable ||
          (post.writes && !memory->model().writable) ||
          remote.offset + remote.size > memory->size() ||
          remote.word_offset + datapath::kGenerationBytes > word->size()) {
        return false;
      }
    }
    return true;
  }

  std::vector<transport::Job> cut_into_jobs(const Post& post, Slot& slot) {
    const transport::LinkModel& model = slot.imports.front().memory->model();
    std::vector<transport::Job> jobs;
    std::int64_t room = 0;
    for (std::size_t i = 0; i < post.local.size(); ++i) {
      const RemoteRange& range = post.remote[i];
      const Window& window = queue_.regions.local[post.local[i].region].window;
      const auto index =
          std::ranges::lower_bound(slot.regions, range.region) - slot.regions.begin();
      const std::int64_t there = queue_.regions.remote[range.region]->offset + range.offset;
      const std::int64_t here = window.offset + post.local[i].offset;
      for (std::int64_t done = 0; done < range.length;) {
        if (room == 0 || jobs.back().segments.size() == model.job_segments) {
          jobs.push_back({.large = post.bytes >= kLargerThanCaches, .write = post.writes});
          room = model.job_bytes;
        }
        const std::int64_t length = std::min(room, range.length - done);
        jobs.back().segments.push_back({slot.imports[2 * index].memory.get(),
                                        window.memory->registration(*transport_),
                                        {there + done, here + done, length}});
        room -= length;
        done += length;
      }
    }
    // Closing a region shuts the link out of it, so its word only has to tell of what came before
    // the post, and is read beside the data.
    if (post.writes) jobs.emplace_back();
    if (!slot.words.region) {
      slot.words = data_path_.scratch().allocate(std::ssize(queue_.regions.remote) *
                                                 datapath::kGenerationBytes);
    }
    for (std::int64_t i = 0; i < std::ssize(slot.regions); ++i) {
      jobs.back().segments.push_back(
          {slot.imports[(2 * i) + 1].memory.get(),
           slot.words.region->registration(*transport_),
           {queue_.regions.remote[slot.regions[i]]->word_offset,
            slot.words.offset + (i * datapath::kGenerationBytes), datapath::kGenerationBytes}});
    }
    return jobs;
  }

  void start_batch(Post& post, const Slot& slot) {
    std::set<Device> gpus;
    for (const Post::LocalPlace& place : post.local) {
      if (const Device user = queue_.regions.local[place.region].user; user.is_gpu()) {
        gpus.insert(user);
      }
    }
    // On the caller's thread, so that the post does not wait for work that is launched after it.
    const gpu::Events launched = gpu::record_events(gpus, post.streams);
    slot.tally->expect(1);
    batches_.submit([this, &post, launched, tally = slot.tally] {
      std::optional<Error> error;
      try {
        if (tally->stopped) throw cancelled_post_error(false);
        const InterruptScope until_stopped([&] { return tally->stopped.load(); });
        run_batch(post, launched);
      } catch (...) {
        error = current_error();
      }
      tally->report(error);
    });
  }

  void run_batch(Post& post, const gpu::Events& launched) const {
    std::map<std::pair<std::size_t, std::uint64_t>, std::vector<StridedCopy>> by_regions;
    for (std::size_t i = 0; i < post.local.size(); ++i) {
      StridedCopy copy{post.remote[i].offset, post.local[i].offset, post.remote[i].length};
      if (post.writes) std::swap(copy.source_offset, copy.destination_offset);
      by_regions[{post.local[i].region, post.remote[i].region}].push_back(std::move(copy));
    }
    std::vector<BatchCore::Entry> entries;
    entries.reserve(by_regions.size());
    for (const auto& [pair, copies] : by_regions) {
      entries.push_back(
          {queue_.regions.local[pair.first].core, queue_.regions.remote[pair.second], copies});
    }
    BatchCore batch(queue_.endpoint, entries, post.writes, {.timeout = queue_.timeout});
    post.is_metered = true;
    batch.run({.timeout = queue_.timeout, .streams = post.streams}, launched);
  }

  /// Takes the outcomes of the posts whose data has stopped moving, and sends their notifications.
  bool finish_moves() {
    const std::uint64_t first = moving_;
    for (; moving_ != posts_.next() && slot(moving_).tally->is_complete(); ++moving_) {
      const Post& post = posts_[moving_];
      Slot& moved = slot(moving_);
      moved.error = moved.tally->error();
      if (!moved.error && moved.link && !regions_are_open(moved)) {
        moved.error = stale_descriptor_error(queue_.regions.peer.address, true);
      }
      let_go(moved);
      moved.touched = moved.touched || (!moved.error && post.bytes > 0);
      if (moved.error || !post.notifies) continue;
      try {
        if (stopping_) throw cancelled_post_error(false);
        moved.tally->expect(1);
        start_notification(data_path_, queue_.regions.peer, post.notification,
                           [tally = moved.tally](const auto& error) { tally->report(error); });
      } catch (...) {
        moved.tally->expect(0);
        moved.error = current_error();
      }
    }
    return moving_ != first;
  }

  [[nodiscard]] bool regions_are_open(const Slot& slot) const {
    const std::byte* word = slot.words.data();
    for (const std::uint64_t index : slot.regions) {
      const std::uint64_t id = queue_.regions.remote[index]->id;
      if (std::memcmp(word, &id, sizeof id) != 0) return false;
      word += sizeof id;
    }
    return true;
  }

  static void let_go(Slot& slot) {
    slot.jobs.clear();
    slot.regions.clear();
    slot.imports.clear();
    slot.link.reset();
  }

  void end_oldest(std::optional<Error> error) {
    if (error) {
      error =
          Error(error->code(), error->what(), error->partial() || slot(posts_.oldest()).touched);
    }
    posts_.end(std::move(error));
    stopping_ = stopping_ && posts_.any_in_progress();
  }

  QueueParts& queue_;
  Posts& posts_;
  datapath::DataPath& data_path_;
  transport::Transport* transport_;
  std::vector<Slot> slots_;
  std::uint64_t moving_;  ///< The first post whose data may still move. Those before it notify.
  bool stopping_ = false;
  ThreadPool batches_{"shardwire-post", 8};
};

}  // namespace

std::unique_ptr<Carrier> carry_on_channel(QueueParts& queue, transport::Transport* one_sided) {
  return std::make_unique<ChannelCarrier>(queue, one_sided);
}

}  // namespace shardwire::endpoint
