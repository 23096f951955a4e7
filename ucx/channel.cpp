#include "ucx/channel.hpp"

#include <algorithm>
#include <list>
#include <utility>

#include "core/concurrency/inbox.hpp"
#include "core/concurrency/mailbox.hpp"
#include "core/concurrency/thread.hpp"
#include "ucx/packed.hpp"
#include "ucx/peer_worker.hpp"

namespace shardwire::ucx {
namespace {

using transport::JobId;

/// How long a cancelled job's operations get to finish, before the channel is broken to end them.
constexpr std::chrono::milliseconds kDrainLimit{200};
constexpr int kBusyCheckMilliseconds = 50;
constexpr Seconds kConnectLimit{20};

class UcxChannel final : public transport::Channel {
 public:
  explicit UcxChannel(std::string peer)
      : peer_(std::move(peer)), thread_(start_thread("shardwire-ucx", [this] { run(); })) {}

  ~UcxChannel() override {
    inbox_->post([this] { stopping_ = true; });
    thread_.join();
  }

  void connect(const std::shared_ptr<Context>& context, const transport::Handshake& handshake,
               const Deadline& deadline) {
    Bytes own_address;
    inbox_->call([&] {
      peer_worker_ = std::make_unique<PeerWorker>(context);
      own_address = peer_worker_->worker().address();
    });
    const auto answer = net::decode<wire::PackedT>(handshake(net::encode(seal(own_address))));
    inbox_->call([&] { peer_worker_->connect(unseal(&answer)); });
    // A write of nothing is a flush, which ends once UCX has set the connection up.
    const auto flushed = std::make_shared<Mailbox<transport::Outcome>>();
    read({.write = true, .done = [flushed](auto outcome) { flushed->push(std::move(outcome)); }});
    const auto outcome = flushed->try_pop(deadline.within(kConnectLimit));
    if (!outcome) deadline.check("connecting to " + peer_);
    if (!outcome || outcome->error) {
      fail(ErrorCode::Unsupported, "{}", outcome ? outcome->error->what() : "there is no answer");
    }
  }

  std::vector<std::shared_ptr<transport::RemoteMemory>> import(
      std::span<const transport::RegionDescription> regions,
      const Deadline& /*deadline*/) override {
    std::vector<std::shared_ptr<transport::RemoteMemory>> imported;
    imported.reserve(regions.size());
    inbox_->call([&] {
      for (const transport::RegionDescription& region : regions) {
        const auto details = net::decode<wire::RegionT>(region.details);
        const Bytes packed = unseal(details.key.get());
        // On a broken channel the first job fails, which makes the caller connect anew.
        const bool usable = peer_worker_ && peer_worker_->status() == UCS_OK;
        Key key{.address = details.address, .on_gpu = details.on_gpu};
        if (usable) key = peer_worker_->unpack(packed, key);
        imported.push_back(
            std::make_shared<PeerMemory>(region, details.writable, key, forget_on_release(key)));
      }
    });
    return imported;
  }

  JobId read(transport::Job job) override {
    const JobId id = ++last_job_;
    // Once the job has ended, another thread may destroy this channel.
    const std::shared_ptr<Inbox> inbox = inbox_;
    inbox->post([this, id, job = std::move(job)]() mutable { admit(id, std::move(job)); });
    return id;
  }

  void cancel(JobId job) override {
    const std::shared_ptr<Inbox> inbox = inbox_;
    inbox->post([this, job] {
      const auto work = std::ranges::find(jobs_, job, &ActiveJob::id);
      if (work == jobs_.end()) return;
      work->error = Error(ErrorCode::Cancelled, "the transfer was cancelled");
      work->drain_by = std::min(work->drain_by, Clock::now() + kDrainLimit);
    });
  }

  [[nodiscard]] bool healthy() const override { return healthy_; }

  void when_broken(const std::function<void()>& hang_up) override {
    inbox_->post([this, hang_up] { hang_up_ = hang_up; });
  }

  void owner_lost() override {
    inbox_->post([this] { close_with("its connection has ended", false); });
  }

 private:
  Hold forget_on_release(const Key& key) {
    return on_release([this, inbox = inbox_, key] {
      inbox->post([this, key] {
        if (peer_worker_) peer_worker_->forget(key);
      });
    });
  }

  void run() {
    for (inbox_->run_tasks(); !stopping_; inbox_->run_tasks()) {
      if (peer_worker_) advance_jobs();
      if (peer_worker_) {
        peer_worker_->worker().progress(inbox_->wakeup(),
                                        jobs_.empty() ? -1 : kBusyCheckMilliseconds);
      } else {
        await_wakeup(inbox_->wakeup(), -1, -1);
      }
    }
    peer_worker_.reset();
  }

  void admit(JobId id, transport::Job job) {
    const auto writable = [](const auto& segment) { return segment.source->model().writable; };
    if (job.write && !std::ranges::all_of(job.segments, writable)) {
      job.done({make_error(ErrorCode::InvalidArgument, "the region of {} is read-only", peer_)});
    } else if (!peer_worker_) {
      job.done(broken_);
    } else {
      jobs_.push_back({.id = id, .job = std::move(job)});
    }
  }

  void advance_jobs() {
    bool overdue = false;
    for (auto work = jobs_.begin(); work != jobs_.end();) {
      if (peer_worker_->advance(*work)) {
        work->job.done({.error = std::move(work->error), .operations = work->operations});
        work = jobs_.erase(work);
      } else {
        overdue = overdue || (work->error && Clock::now() >= work->drain_by);
        ++work;
      }
    }
    if (peer_worker_->status() != UCS_OK) {
      close_with(explain(peer_worker_->status()), false);
    } else if (overdue) {
      close_with("the channel was closed to stop another transfer", true);
    }
  }

  void close_with(std::string_view reason, bool bystander) {
    if (!peer_worker_) return;
    peer_worker_.reset();
    if (hang_up_) hang_up_();
    healthy_ = false;
    broken_ = {make_error(ErrorCode::PeerLost, "lost {} over UCX: {}", peer_, reason), bystander};
    for (const ActiveJob& work : std::exchange(jobs_, {})) {
      work.job.done(work.error ? transport::Outcome{work.error} : broken_);
    }
  }

  std::string peer_;
  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  std::atomic<JobId> last_job_ = 0;
  std::atomic<bool> healthy_ = true;

  // Only the channel's thread touches these.
  std::list<ActiveJob> jobs_;
  std::unique_ptr<PeerWorker> peer_worker_;  ///< None once broken.
  transport::Outcome broken_;
  std::function<void()> hang_up_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace

std::shared_ptr<transport::Channel> open_channel(const std::shared_ptr<Context>& context,
                                                 const transport::Handshake& handshake,
                                                 std::string peer, const Deadline& deadline) {
  auto channel = std::make_shared<UcxChannel>(std::move(peer));
  channel->connect(context, handshake, deadline);
  return channel;
}

}  // namespace shardwire::ucx
