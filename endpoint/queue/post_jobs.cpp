#include "endpoint/queue/post_jobs.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "datapath/memory/generation.hpp"
#include "endpoint/open_check.hpp"

namespace shardwire::endpoint {
namespace {

/// Beside more than this, a round trip for the notification costs little.
constexpr std::int64_t kSmallPostBytes = kMiB;
constexpr std::int64_t kWord = datapath::kGenerationBytes;
constexpr std::int64_t kRoomOffset = transport::kMaxMessageBytes;
constexpr std::int64_t kWordsOffset = kRoomOffset + kWord;

/// False too if the transport fails in a way that leaves others to try.
template <class Prepare>
bool succeeds(const Prepare& prepare) {
  try {
    return prepare();
  } catch (const Error& error) {
    if (!transport::is_transport_failure(error)) throw;
    return false;
  }
}

}  // namespace

std::shared_ptr<transport::RemoteMemory> PostJobs::import(transport::RegionId region) {
  datapath::DataPath& data_path = queue_.endpoint->data_path;
  if (scratch_keys_ == nullptr) {
    scratch_ =
        data_path.scratch().allocate(kWordsOffset + (std::ssize(queue_.regions.remote) * kWord));
    scratch_keys_ = scratch_.region->registration(*transport_);
  }
  if (!link_) {
    peer_ = data_path.peer(queue_.regions.peer);
    link_ = peer_->open_link(*transport_);
  }
  auto memory = link_ ? peer_->imported(*link_, region) : nullptr;
  if (!memory && !peer_->recent_refusal(*transport_)) {
    const CancellableCall call(queue_.calls, queue_.cancels, queue_.timeout);
    if (!link_) link_ = peer_->link(*transport_, call.deadline());
    memory = peer_->import(*link_, {&region, 1}, call.deadline()).front().memory;
  }
  return memory && memory->model().readable ? memory : nullptr;
}

bool PostJobs::prepare_blocks(const Post& post) {
  const auto is_registered = [&](const Post::LocalPlace& place) {
    const QueueRegions::Local& local = queue_.regions.local[place.region];
    if (local.user.is_gpu() || (post.writes && local.core->constant())) return false;
    local_keys_[place.region] = local.window.memory->registration(*transport_);
    return true;
  };
  if (transport_ == nullptr) return false;
  local_keys_.resize(queue_.regions.local.size());
  if (!succeeds([&] { return std::ranges::all_of(post.local, is_registered); })) return false;
  for (const RemoteRange& range : post.remote) {
    const auto place = std::ranges::lower_bound(remotes_, range.region, {}, &Remote::index);
    if (place == remotes_.end() || place->index != range.region) {
      remotes_.insert(place, {.index = range.region});
    }
  }
  const auto is_reached = [&](Remote& remote) {
    const Descriptor& region = *queue_.regions.remote[remote.index];
    if (region.on_gpu) return false;
    remote.memory = import(region.region);
    remote.word = import(region.word_region);
    return remote.memory && remote.word && (!post.writes || remote.memory->model().writable) &&
           region.offset + region.size <= remote.memory->size() &&
           region.word_offset + kWord <= remote.word->size();
  };
  if (succeeds([&] { return std::ranges::all_of(remotes_, is_reached); })) return true;
  remotes_.clear();
  return false;
}

bool PostJobs::prepare_message(const Post& post) {
  const Descriptor& owner = *queue_.regions.remote.front();
  const std::size_t bytes = sizeof(MessageHeader) + post.notification.size() +
                            queue_.endpoint->data_path.address().address.size();
  if (transport_ == nullptr || owner.room_region == 0 ||
      std::cmp_greater(bytes, transport::kMaxMessageBytes)) {
    return false;
  }
  return succeeds([&] {
    room_word_ = import(owner.room_region);
    return room_word_ && link_->channel->takes_messages() &&
           owner.room_offset + kWord <= room_word_->size();
  });
}

// The owner can check one region before it queues the notification.
bool PostJobs::is_small(const Post& post) const {
  if (remotes_.size() != 1) return false;
  const transport::LinkModel& model = remotes_.front().memory->model();
  return post.bytes <= std::min(kSmallPostBytes, model.job_bytes) &&
         post.local.size() <= model.job_segments;
}

transport::Job& PostJobs::add_job() {
  if (job_count_ == jobs_.size()) jobs_.emplace_back();
  transport::Job& job = jobs_[job_count_++];
  job = {.segments = std::move(job.segments),
         .done = [this, kept = &job](transport::Outcome outcome) {
           kept->segments = std::move(outcome.segments);
           if (kept->message) {
             may_have_notified_ = !outcome.error || outcome.error->code() == ErrorCode::PeerLost;
           }
           tally_.report(outcome.error);
         }};
  job.segments.clear();
  return job;
}

void PostJobs::add_word(transport::Job& job, const transport::RemoteMemory& memory,
                        std::int64_t there, std::int64_t here) const {
  job.segments.push_back({&memory, scratch_keys_, {there, scratch_.offset + here, kWord}});
}

void PostJobs::add_message(transport::Job& job, const Post& post, std::uint64_t region) const {
  const std::string& sender = queue_.endpoint->data_path.address().address;
  const MessageHeader header{.region = region, .sender_bytes = sender.size()};
  char* const start = reinterpret_cast<char*>(scratch_.data());
  std::memcpy(start, &header, sizeof header);
  char* end = std::ranges::copy(sender, start + sizeof header).out;
  end = std::ranges::copy(post.notification, end).out;
  job.message = {scratch_keys_, scratch_.offset, end - start};
}

void PostJobs::start_blocks(const Post& post, bool with_message, bool polled) {
  const transport::LinkModel& model = remotes_.front().memory->model();
  transport::Job* job = nullptr;
  std::int64_t room = 0;
  for (std::size_t i = 0; i < post.local.size(); ++i) {
    const RemoteRange& range = post.remote[i];
    const Window& window = queue_.regions.local[post.local[i].region].window;
    const Remote& remote = *std::ranges::lower_bound(remotes_, range.region, {}, &Remote::index);
    const std::int64_t there = queue_.regions.remote[range.region]->offset + range.offset;
    const std::int64_t here = window.offset + post.local[i].offset;
    for (std::int64_t done = 0; done < range.length;) {
      if (room == 0 || job->segments.size() == model.job_segments) {
        job = &add_job();
        job->large = post.bytes >= kLargerThanCaches;
        job->write = post.writes;
        room = model.job_bytes;
      }
      const std::int64_t length = std::min(room, range.length - done);
      job->segments.push_back({remote.memory.get(),
                               local_keys_[post.local[i].region],
                               {there + done, here + done, length}});
      room -= length;
      done += length;
    }
  }
  if (with_message) add_message(jobs_.front(), post, queue_.regions.remote[remotes_[0].index]->id);
  // Closing a region shuts the link out of it, so its word only has to tell of what came before
  // the post, and is read beside the data.
  transport::Job& words = post.writes ? add_job() : jobs_[job_count_ - 1];
  std::int64_t here = kWordsOffset;
  for (const Remote& remote : remotes_) {
    add_word(words, *remote.word, queue_.regions.remote[remote.index]->word_offset, here);
    here += kWord;
  }
  checks_words_ = true;
  start_jobs(0, polled);
}

void PostJobs::start_message(const Post& post) {
  add_message(add_job(), post, 0);
  start_jobs(job_count_ - 1, false);
}

// Its failure is not the post's, whose notification may well arrive.
void PostJobs::start_reading_room() {
  transport::Job& job = add_job();
  add_word(job, *room_word_, queue_.regions.remote.front()->room_offset, kRoomOffset);
  job.done = [this, kept = &job](transport::Outcome outcome) {
    kept->segments = std::move(outcome.segments);
    if (!outcome.error) std::memcpy(&room_.emplace(), scratch_.data() + kRoomOffset, kWord);
    tally_.report(std::nullopt);
  };
  start_jobs(job_count_ - 1, false);
}

void PostJobs::start_jobs(std::size_t first, bool polled) {
  ids_.reserve(job_count_);
  for (std::size_t i = first; i < job_count_; ++i) {
    jobs_[i].polled = polled;
    tally_.expect_one();
    ids_.push_back(link_->channel->read(std::move(jobs_[i])));
  }
}

void PostJobs::poll() const {
  if (!have_ended()) link_->channel->poll();
}

void PostJobs::stop_polling() const {
  if (!have_ended()) link_->channel->stop_polling();
}

void PostJobs::cancel() const {
  for (const transport::JobId job : ids_) link_->channel->cancel(job);
}

std::optional<Error> PostJobs::take_error() {
  std::optional<Error> error = tally_.take_error();
  if (std::exchange(checks_words_, false) && !error && !regions_are_open()) {
    error = stale_descriptor_error(queue_.regions.peer.address, true);
  }
  // The job that reads a write's word can fail by itself.
  if (std::exchange(may_have_notified_, false) && error &&
      error->code() != ErrorCode::VersionRevoked) {
    error =
        make_error(ErrorCode::PeerLost, "{}; the owner may have the notification", error->what());
  }
  remotes_.clear();
  ids_.clear();
  return error;
}

bool PostJobs::regions_are_open() const {
  const std::byte* word = scratch_.data() + kWordsOffset;
  for (const Remote& remote : remotes_) {
    const std::uint64_t id = queue_.regions.remote[remote.index]->id;
    if (std::memcmp(word, &id, sizeof id) != 0) return false;
    word += sizeof id;
  }
  return true;
}

void PostJobs::release() {
  job_count_ = 0;
  room_word_.reset();
  link_.reset();
  peer_.reset();
}

}  // namespace shardwire::endpoint
