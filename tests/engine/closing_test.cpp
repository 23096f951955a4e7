// Closing from several threads at once, and from the callbacks of the object that closes.
#include <atomic>
#include <barrier>
#include <future>
#include <latch>
#include <optional>
#include <thread>

#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

constexpr Seconds kAmple{60};
constexpr std::chrono::milliseconds kMoment{100};

/// Memory whose owner runs `when_dropped` once the library lets go of it.
Part watched(const Part& part, std::function<void()> when_dropped) {
  Part result = part;
  result.tensor.owner = {nullptr,
                         [part, when_dropped = std::move(when_dropped)](void*) { when_dropped(); }};
  return result;
}

/// Holds the first close up at one point, and sees whether a second one returns meanwhile.
class Overtaking {
 public:
  std::function<void()> obstacle() {
    return [this] {
      reached_.count_down();
      cleared_.wait();
    };
  }

  bool happens(const std::function<void()>& first, const std::function<void()>& second) {
    const std::jthread leading(first);
    reached_.wait();
    const auto following = std::async(std::launch::async, second);
    const bool overtook = following.wait_for(kMoment) == std::future_status::ready;
    cleared_.count_down();
    return overtook;
  }
  bool happens(const std::function<void()>& close) { return happens(close, close); }

 private:
  std::latch reached_{1};
  std::latch cleared_{1};
};

class Closing : public Cluster {
 public:
  Closing() {
    second.put(source_part("w", {4}));
    offered.publish(1);
  }

  /// A read that ends only once `go` opens.
  Handle<TensorView> held_read(Client& reader) {
    return reader.get_async("w", {}, {.progress = [this](auto, auto) { go.wait(); }});
  }

  Share offered = second.share("model", {source_part("w", {4})});
  Part out = poisoned_part("w", {4});
  std::latch go{1};
  Overtaking overtaking;
};

TEST_F(Closing, ASecondCloseOfAShareWaitsForTheFirst) {
  Share share = volume.share("m", {watched(out, overtaking.obstacle())});
  EXPECT_FALSE(overtaking.happens([&] { share.close(); }));
}

TEST_F(Closing, ASecondCloseOfASubscriptionWaitsForTheFirst) {
  Subscription subscription = client.subscribe("m", {watched(out, overtaking.obstacle())});
  EXPECT_FALSE(overtaking.happens([&] { subscription.close(); }));
}

TEST_F(Closing, AVolumeWaitsForAShareThatIsClosing) {
  Share share = volume.share("m", {watched(out, overtaking.obstacle())});
  EXPECT_FALSE(overtaking.happens([&] { share.close(); }, [&] { volume.close(); }));
}

TEST_F(Closing, ASecondCloseOfAnEndpointWaitsForTheFirst) {
  Endpoint endpoint;
  Region region = endpoint.register_memory(
      out.tensor.data, 16, {.owner = watched(out, overtaking.obstacle()).tensor.owner});
  EXPECT_FALSE(overtaking.happens([&] { endpoint.close(); }));
}

TEST_F(Closing, EveryCloseOfAClientWaitsForOnDone) {
  auto pull = client.subscribe("nothing", {out}).pull_async();
  pull.on_done(overtaking.obstacle());
  EXPECT_FALSE(overtaking.happens([&] { client.close(); }));
}

TEST_F(Closing, SharesAndSubscriptionsLetGoWithTheirOwner) {
  int dropped = 0;
  const auto counted = [&](const std::string& key) {
    return watched(source_part(key, {4}), [&] { ++dropped; });
  };
  Share in_place = volume.share("a", {counted("w")});
  Share copied =
      volume.share("b", [part = counted("w")] { return std::vector{part}; }, {.copy = true});
  in_place.publish(1);
  copied.publish(1);
  Subscription plain = client.subscribe("a", {counted("w")});
  Subscription resharing = client.subscribe("b", {counted("w")}, {.reshare = true});
  plain.pull();
  resharing.pull();
  EXPECT_EQ(dropped, 0);
  client.close();
  EXPECT_EQ(dropped, 2);
  volume.close();
  EXPECT_EQ(dropped, 4);
  EXPECT_EQ(copied.version(), std::nullopt);
}

TEST_F(Closing, AVolumeFreesTheSnapshotsOfItsShares) {
  Share share = volume.share("m", {source_part("w", {1024, 1024})}, {.copy = true});
  share.publish(1);
  share.publish(2);
  EXPECT_GE(volume.counters().at("volume_memory_bytes"), 8 << 20);
  volume.close();
  EXPECT_EQ(volume.counters().at("volume_memory_bytes"), 0);
}

TEST_F(Closing, AProviderMayHoldTheLastCopyOfItsShare) {
  auto self = std::make_shared<std::optional<Share>>();
  *self = volume.share("m", [self, this] { return std::vector{out}; });
  const std::weak_ptr<void> alive = std::exchange(self, nullptr);
  volume.close();
  EXPECT_TRUE(alive.expired());
}

TEST_F(Closing, ADeleterMayCloseWhatIsClosing) {
  std::optional<Share> share;
  share = volume.share("m", {watched(out, [&] {
                         share->close();
                         volume.close();
                       })});
  share->close();
  EXPECT_TRUE(fails_with(kInvalid, {"volume is closed"}, [&] { volume.put(out); }));
}

/// Runs `call`, which may succeed if it had nothing left to wait for.
void ends(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::Cancelled) << error.what();
  }
}

enum class Callback : std::uint8_t { Provider, Group, Progress, OnDone };
enum class Deed : std::uint8_t { Cancel, CloseSubscription, CloseClient, DestroyAll };

// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest's way to give a fixture parameters.
class PullCallbacks : public Closing,
                      public ::testing::WithParamInterface<std::tuple<Callback, Deed, bool>> {};
INSTANTIATE_TEST_SUITE_P(, PullCallbacks,
                         ::testing::Combine(::testing::Values(Callback::Provider, Callback::Group,
                                                              Callback::Progress, Callback::OnDone),
                                            ::testing::Values(Deed::Cancel, Deed::CloseSubscription,
                                                              Deed::CloseClient, Deed::DestroyAll),
                                            ::testing::Bool()));

TEST_P(PullCallbacks, MayEndTheirOwnObjects) {
  const auto [callback, deed, in_background] = GetParam();
  std::optional<Client> reader(registry.address());
  std::optional<Subscription> subscription;
  std::optional<Handle<Report>> handle;
  std::atomic<bool> armed = false;
  std::atomic<bool> dropped = false;
  std::latch acted(1);
  const auto act = [&, callback = callback, deed = deed](Callback from) {
    if (!armed) return;
    go.wait();
    if (from != callback) return;
    armed = false;
    if (deed == Deed::Cancel && handle) handle->cancel();
    if (deed == Deed::CloseSubscription) subscription->close();
    if (deed == Deed::CloseClient) reader->close();
    if (deed == Deed::DestroyAll) {
      handle.reset();
      subscription.reset();
      reader.reset();
    }
    acted.count_down();
  };
  subscription = reader->subscribe("model", [&, part = watched(out, [&] { dropped = true; })] {
    act(Callback::Provider);
    return std::vector{part};
  });
  const PullOptions options{.group =
                                [&](const auto& numbers) {
                                  act(Callback::Group);
                                  return numbers;
                                },
                            .read = {.progress = [&](auto, auto) { act(Callback::Progress); }}};
  armed = true;
  if (in_background || callback == Callback::OnDone) {
    handle = subscription->pull_async(options);
    if (callback == Callback::OnDone) handle->on_done([&] { act(Callback::OnDone); });
    go.count_down();
    acted.wait();
    if (handle) ends([&] { handle->wait(); });
    if (deed == Deed::DestroyAll) eventually([&] { return dropped.load(); });
  } else {
    go.count_down();
    ends([&] { subscription->pull(options); });
  }
  EXPECT_EQ(dropped, deed != Deed::Cancel) << "a close is complete when the call ends";
  if (deed == Deed::Cancel) {
    EXPECT_EQ(subscription->pull().version, 1);
    EXPECT_TRUE(holds(out, 1));
  } else if (subscription) {
    EXPECT_TRUE(fails_with(kInvalid, {"closed"}, [&] { subscription->pull(); }));
  }
  // A client that was destroyed in the background must be gone before the process ends.
  subscription.reset();
  handle.reset();
  reader.reset();
  EXPECT_TRUE(eventually([&] { return registry.counters().at("sessions") == 3; }));
}

TEST_F(Closing, AProviderMayEndItsShareOrVolume) {
  for (int deed = 0; deed < 3; ++deed) {
    std::optional<Volume> owner(registry.address());
    std::optional<Share> share;
    bool dropped = false;
    share = owner->share("m", [&, part = watched(out, [&] { dropped = true; })] {
      if (share && deed == 0) share->close();
      if (share && deed == 1) owner->close();
      if (share && deed == 2) {
        share.reset();
        owner.reset();
      }
      return std::vector{part};
    });
    ends([&] { share->update(1, [] {}); });
    EXPECT_TRUE(dropped) << deed;
    EXPECT_FALSE(client.exists("m/w")) << deed;
  }
}

TEST_F(Closing, ProgressMayDestroyTheClientThatReads) {
  auto reader = std::make_unique<Client>(registry.address());
  reader->get(out, {.progress = [&](auto, auto) { reader.reset(); }});
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(Closing, MoreReadsThanThreadsMayEachCloseTheClientWhenDone) {
  constexpr int kReads = 100;
  std::latch closed(kReads);
  std::vector<Handle<TensorView>> reads;
  for (int i = 0; i < kReads; ++i) {
    reads.push_back(held_read(client));
    reads.back().on_done([&] {
      client.close();
      closed.count_down();
    });
  }
  auto pull = client.subscribe("nothing", {out}).pull_async();
  pull.on_done([&] { client.close(); });
  go.count_down();
  closed.wait();
  client.close();
  EXPECT_TRUE(fails_with(ErrorCode::Cancelled, {}, [&] { pull.wait(); }));
}

TEST_F(Closing, TwoCallbacksMayCloseEachOthersClient) {
  Client other(registry.address());
  std::barrier both(2);
  const auto read = [&](Client& own, Client& closed) {
    return own.get_async("w", {}, {.progress = [&](auto, auto) {
                           both.arrive_and_wait();
                           closed.close();
                         }});
  };
  auto first = read(client, other);
  auto next = read(other, client);
  ends([&] { first.wait(kAmple); });
  ends([&] { next.wait(kAmple); });
  EXPECT_TRUE(fails_with(kInvalid, {"closed"}, [&] { client.keys(); }));
  EXPECT_TRUE(fails_with(kInvalid, {"closed"}, [&] { other.keys(); }));
}

TEST_F(Closing, ACallbackThatClosesAnotherObjectWaitsForIt) {
  bool dropped = false;
  Subscription other = client.subscribe("model", {watched(out, [&] { dropped = true; })});
  client.get("w", {}, {.progress = [&](auto, auto) {
               other.close();
               EXPECT_TRUE(dropped);
             }});
}

TEST_F(Closing, OnDoneMayEndAPostsObjects) {
  for (int deed = 0; deed < 4; ++deed) {
    Endpoint owner;
    const Part source = source_part("w", {4});
    const Region served = owner.register_memory(source.tensor.data, 16);
    poison(out);
    std::atomic<bool> dropped = false;
    std::optional<Endpoint> endpoint(std::in_place);
    std::optional<Region> region = endpoint->register_memory(
        out.tensor.data, 16, {.owner = watched(out, [&] { dropped = true; }).tensor.owner});
    std::optional<Batch> batch = endpoint->prepare_read(
        *region, endpoint->import_region(served.descriptor()), {{.run_length = 16}});
    std::optional<Handle<Report>> post = batch->post({.notify = ""});
    std::promise<bool> dropped_in_callback;
    post->on_done([&] {
      if (deed == 0) batch->close();
      if (deed == 1) region->close();
      if (deed == 2) endpoint->close();
      if (deed == 3) {
        post.reset();
        batch.reset();
        region.reset();
        endpoint.reset();
      }
      dropped_in_callback.set_value(dropped);
    });
    EXPECT_EQ(dropped_in_callback.get_future().get(), deed != 0) << deed;
    EXPECT_TRUE(holds(out, 1));
  }
}

TEST_F(Closing, TheLogHandlerMayCloseTheClientWhoseCallLogs) {
  Volume tcp_only(registry.address(), {{.transports = {"tcp"}}});
  tcp_only.put(source_part("far", {4}));
  set_log_handler([&](LogLevel, std::string_view message) {
    if (!message.starts_with("falling back")) return;
    client.close();
    tcp_only.close();
    registry.close();
    set_log_handler({});
  });
  EXPECT_THROW(client.get("far"), Error);
  EXPECT_TRUE(fails_with(kInvalid, {"closed"}, [&] { client.keys(); }));
  EXPECT_TRUE(fails_with(kInvalid, {"closed"}, [&] { tcp_only.put(out); }));
  client.close();
  tcp_only.close();
  registry.close();
}

TEST(ClosingFromTheLog, OnAThreadOfTheObjectItself) {
  Registry registry;
  std::optional<Client> client(registry.address());
  std::atomic<bool> dropped = false;
  std::optional<Handle<Report>> pull =
      client->subscribe("m", {watched(poisoned_part("w", {4}), [&] { dropped = true; })})
          .pull_async();
  const std::int64_t threads = count_own("task");
  set_log_handler([&](LogLevel level, std::string_view) {
    if (level != LogLevel::Warning) return;
    pull.reset();
    client.reset();
  });
  registry.close();
  EXPECT_TRUE(eventually([&] { return dropped.load(); }));
  set_log_handler({});
  // Those of the registry, the session, the pull, and at least two of the endpoint.
  EXPECT_TRUE(eventually([&] { return count_own("task") <= threads - 5; }));
}

}  // namespace
}  // namespace shardwire::test
