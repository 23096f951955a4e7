// One owner that holds its replies back, while another goes on sending.
#include <array>
#include <mutex>
#include <set>
#include <thread>

#include <gtest/gtest.h>

#include "datapath/peers/owner_session.hpp"
#include "datapath/transfer/transfer.hpp"
#include "tests/support/peer_process.hpp"

namespace shardwire::datapath {
namespace {

/// Serves a data path's memory on a port of its own, and puts off the requests that it is told to.
class StallingOwner {
 public:
  StallingOwner(DataPath& owner, std::set<wire::Verb> stalled) : stalled_(std::move(stalled)) {
    const auto packer = std::make_shared<Packer>(owner.transports(), owner.network().reactor, kMiB);
    listener_ = net::Listener::start(
        owner.network(), {"127.0.0.1"}, [this, &owner, packer](const auto& connection) {
          return std::make_shared<Session>(
              *this,
              std::make_shared<OwnerSession>(owner.transports(), packer, connection, nullptr));
        });
    address = {VolumeId{7}, listener_->address().numeric().text(), owner.address().host};
  }

  void resume() {
    const std::lock_guard lock(mutex_);
    stalled_.clear();
    for (const auto& request : std::exchange(put_off_, {})) request();
  }

  PeerAddress address;

 private:
  struct Session : net::Session {
    Session(StallingOwner& of, std::shared_ptr<net::Session> serving)
        : owner(&of), inner(std::move(serving)) {}
    void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override {
      const std::lock_guard lock(owner->mutex_);
      const auto request = [=, to = inner] { to->handle(verb, body, responder); };
      if (owner->stalled_.contains(verb)) {
        owner->put_off_.emplace_back(request);
      } else {
        request();
      }
    }
    StallingOwner* owner;
    std::shared_ptr<net::Session> inner;
  };

  std::mutex mutex_;
  std::set<wire::Verb> stalled_;
  std::vector<std::function<void()>> put_off_;
  std::shared_ptr<net::Listener> listener_;
};

class Silence : public ::testing::Test {
 public:
  static constexpr std::int64_t kSize = 96 * kMiB;

  void SetUp() override { owner.listen({"127.0.0.1"}); }
  void TearDown() override { owner.close(); }

  /// Reads a little from the stalling owner, and the rest slowly from another, which so sends for
  /// three times the silence limit. Returns how much had come when the first was found silent.
  std::optional<std::uint64_t> read(std::set<wire::Verb> stalled) {
    stalling.emplace(owner, std::move(stalled));
    PeerBatch little(reader, stalling->address, {{source.region->id(), target.region, {0, 0, 8}}},
                     Method::Pack);
    PeerBatch rest(reader, owner.address(),
                   {{source.region->id(), target.region, {8, 8, kSize - 8}}}, Method::Pack);
    std::uint64_t done = 0;
    std::optional<std::uint64_t> silent_at;
    const auto slowly = [&](std::uint64_t now, std::uint64_t) {
      done = now;
      if (done == kSize - 8 && !silent_at) stalling->resume();
      if (!silent_at) std::this_thread::sleep_for(std::chrono::milliseconds(32));
    };
    const Failover failover{Seconds(1), [&](const PeerBatch& batch, const SourceFailure& failure) {
                              EXPECT_TRUE(failure.silent);
                              if (&batch == &little) silent_at = done;
                              return &batch == &little;
                            }};
    transfer(reader, std::array{&little, &rest}, Deadline(Seconds(120)), slowly, failover);
    return silent_at;
  }

  std::optional<StallingOwner> stalling;
  DataPath owner{{.transports = {"local"}}};
  DataPath reader{{.transports = {"local"}}};
  Block source = owner.volume_memory().allocate(kSize);
  Block target{allocate_region(reader.transports(), kSize, Access::Destination)};
};

TEST_F(Silence, AFrozenOwnerIsReplacedWhileAnotherStillSends) {
  EXPECT_LT(read({wire::Verb::Pack, wire::Verb::Ping}).value(), kSize / 4 * 3);
  EXPECT_TRUE(reader.health().suspects().contains(stalling->address.id));
  stalling->resume();
  EXPECT_TRUE(test::eventually([&] { return reader.health().suspects().empty(); }));
}

TEST_F(Silence, AnOwnerThatWaitsItsTurnButAnswersIsKept) {
  EXPECT_EQ(read({wire::Verb::Pack}), std::nullopt);
}

TEST_F(Silence, APingClearsAnOwnerOnceAndNeverOneThatFailed) {
  const auto peer = reader.peer(owner.address());
  const auto is_cleared = [&](SourceHealth& health) {
    health.mark_stalled(*peer, Seconds(1));
    peer->call(wire::Verb::Ping, {}, Deadline(Seconds(60)));  // Replies come in order.
    return health.suspects().empty();
  };
  SourceHealth health;
  EXPECT_TRUE(is_cleared(health));
  EXPECT_FALSE(is_cleared(health));
  SourceHealth after_damage;
  after_damage.mark_failed(owner.address().id);
  EXPECT_FALSE(is_cleared(after_damage));
}

TEST_F(Silence, AnswersToOtherCallsDoNotHideAStall) {
  stalling.emplace(owner, std::set{wire::Verb::Pack});
  PeerBatch batch(reader, stalling->address, {{source.region->id(), target.region, {0, 0, 8}}},
                  Method::Pack);
  const std::jthread other_call([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
      reader.peer(stalling->address)->ping();
    }
  });
  const Failover failover{Seconds(0.3), [](auto&, auto& failure) { return failure.silent; }};
  EXPECT_EQ(transfer(reader, std::array{&batch}, Deadline(Seconds(60)), {}, failover).useful_bytes,
            0);
}

}  // namespace
}  // namespace shardwire::datapath
