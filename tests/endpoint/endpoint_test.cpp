#include <future>
#include <thread>

#include "endpoint/assisted_write.hpp"
#include "gpu/copy.hpp"
#include "net/listening.hpp"
#include "net/rpc/message.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/endpoint/two_endpoints.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/metrics.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

TEST_P(TwoEndpoints, RangesAndStridesMoveBothWaysByEveryMethod) {
  const std::vector<StridedCopy> copies = {{7, 3, 300'001},
                                           {400'000, 310'000, 24, {{300, 100, 40}}},
                                           {600'000, 999'000, 8, {{20, 800, -900}, {9, -16, 8}}},
                                           {kMiB, kMiB, 64 * kKiB, {{4, 128 * kKiB, 96 * kKiB}}},
                                           {kSize, kSize, 0}};
  for (const Method method : {Method::Auto, Method::Direct, Method::Span, Method::Pack}) {
    Batch read = user->prepare_read(*local, *remote, copies, {method});
    Batch write = user->prepare_write(*local, *remote, copies, {method});
    for (Batch* batch : {&read, &write, &read, &write}) {
      Bytes& source = batch == &read ? theirs : ours;
      Bytes& destination = batch == &read ? ours : theirs;
      fill_random(source);
      const Bytes expected = after(copies, source, destination);
      const Report report = batch->post().wait(kLong);
      ASSERT_TRUE(destination == expected) << to_string(method);
      EXPECT_EQ(report.transport, GetParam());
      EXPECT_EQ(report.useful_bytes, 300'001 + (24 * 300) + (8 * 180) + (256 * kKiB));
      EXPECT_TRUE(method == Method::Auto || report.method == to_string(method)) << report.method;
    }
  }
}

TEST_P(TwoEndpoints, MetricsTellReadsFromWritesAndCountFailures) {
  Batch read = user->prepare_read(*local, *remote, {whole});
  read.run();
  read.post().wait(kLong);
  user->prepare_write(*local, *remote, {{.run_length = 100}}).run();
  user->notify(owner->address(), "done");
  EXPECT_TRUE(
      fails_with(kRefused, {}, [&] { user->prepare_read(*local, *remote, {{1, 0, kSize}}); }));

  const Metrics metrics = user->metrics();
  const auto bytes = [&](const std::string& call) {
    return series(metrics, "useful_bytes", {{"call", call}, {"transport", GetParam()}}).value;
  };
  EXPECT_EQ(bytes("read"), 2 * kSize);
  EXPECT_EQ(bytes("write"), 100);
  EXPECT_EQ(series(metrics, "transfer_seconds", {{"call", "read"}}).value, 2);
  EXPECT_EQ(series(metrics, "call_seconds", {{"call", "notify"}}).value, 1);
  EXPECT_EQ(series(metrics, "failures", {{"call", "prepare"}, {"code", "InvalidArgument"}}).value,
            1);
}

TEST_P(TwoEndpoints, OneBatchSpansManyRegionsAndStartsNoThreadForEachPost) {
  std::vector<Region> regions;
  std::vector<RegionCopies> copies;
  for (std::int64_t i = 0; i < 64; ++i) {
    regions.push_back(owner->register_memory(&theirs[(63 - i) * 100], 100, {.writable = true}));
    copies.push_back({user->register_memory(static_cast<const void*>(&ours[i * 100]), 100),
                      user->import_region(regions.back().descriptor()),
                      {{.run_length = 100}}});
  }
  Batch batch = user->prepare_write(copies);
  const std::int64_t threads = count_own("task");
  for (int round = 0; round < 40; ++round) batch.post().wait(kLong);
  EXPECT_LT(count_own("task"), threads + 20);
  EXPECT_TRUE(theirs == after({{0, 6300, 100, {{64, 100, -100}}}}, ours, original));
  EXPECT_TRUE(fails_with(kRefused, {"read-only"}, [&] { user->prepare_read(copies); }));
}

TEST_P(TwoEndpoints, ANotificationComesAfterItsDataAndFileDescriptorsTellOfBoth) {
  Batch write = user->prepare_write(*local, *remote, {whole});
  for (const std::string& message : {std::string("a\0b", 3), std::string()}) {
    fill_random(ours);
    EXPECT_FALSE(readable(owner->notification_fd(), 0));
    Handle<Report> posted = write.post({.notify = message});
    ASSERT_TRUE(readable(owner->notification_fd(), 60'000));
    EXPECT_EQ(owner->notifications(), (std::vector<Notification>{{user->address(), message}}));
    EXPECT_TRUE(theirs == ours);
    ASSERT_TRUE(readable(posted.fd(), 60'000));
    EXPECT_TRUE(posted.done());
  }
  // After a read, it tells the owner that the memory may be reused.
  fill_random(theirs);
  const Bytes sent = theirs;
  Handle<Report> posted = user->prepare_read(*local, *remote, {whole}).post({.notify = "read"});
  const std::string sender = owner->notifications(kLong).at(0).sender;
  fill_random(theirs);
  posted.wait(kLong);
  EXPECT_TRUE(ours == sent);
  owner->notify(sender, "thanks");
  EXPECT_EQ(user->notifications().at(0).message, "thanks");
}

TEST_P(TwoEndpoints, AFullQueueRefusesNotificationsAndLosesNone) {
  Endpoint small = make_endpoint("rxe0", {.notification_bytes = 300});
  const Region target = small.register_memory(theirs.data(), 8, {.writable = true});
  Batch write = user->prepare_write(*local, user->import_region(target.descriptor()), {{0, 0, 8}});
  write.run({.notify = "1"});
  write.run({.notify = "2"});
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"notifications()"},
                         [&] { write.run({.notify = "3"}); }));
  EXPECT_EQ(small.notifications({}, 1).at(0).message, "1");
  EXPECT_TRUE(readable(small.notification_fd(), 0));
  write.run({.notify = "4"});
  EXPECT_EQ(small.notifications(),
            (std::vector<Notification>{{user->address(), "2"}, {user->address(), "4"}}));
}

TEST_P(TwoEndpoints, AReadOnlyRegionIsNotWrittenWhateverItsDescriptorSays) {
  const Region sealed = owner->register_memory(theirs.data(), kSize);
  for (const RemoteRegion& target : {user->import_region(sealed.descriptor()),
                                     altered(sealed, [](auto& d) { d.writable = true; })}) {
    EXPECT_TRUE(fails_with(kRefused, {"read-only", owner->address()}, [&] {
      user->prepare_write(*local, target, {whole}).run({.notify = "done"});
    }));
  }
  expect_intact_and_serving();
}

TEST_P(TwoEndpoints, ARangeOutOfBoundsIsRefusedWhateverTheDescriptorSays) {
  for (const StridedCopy& copy : std::vector<StridedCopy>{{1, 0, kSize},
                                                          {0, 1, kSize},
                                                          {-1, 0, 1},
                                                          {0, 0, -1},
                                                          {0, INT64_MAX, 2},
                                                          {0, 0, 1, {{2, 1, kSize}}},
                                                          {0, 0, 1, {{2, -1, 1}}},
                                                          {0, 0, 1, {{3, 1, INT64_MAX}}},
                                                          {0, 0, 8, {{INT32_MAX, 0, 0}}}}) {
    EXPECT_TRUE(fails_with(kRefused, {}, [&] { user->prepare_write(*local, *remote, {copy}); }));
    EXPECT_TRUE(fails_with(kRefused, {}, [&] { user->prepare_read(*local, *remote, {copy}); }));
  }
  EXPECT_TRUE(fails_with(kRefused, {"twice"},
                         [&] { user->prepare_write(*local, *remote, {{0, 0, 10}, {50, 9, 20}}); }));
  const std::vector<RegionCopies> two_entries = {{*local, *remote, {{0, 0, 10}}},
                                                 {*local, *remote, {{50, 9, 20}}}};
  EXPECT_TRUE(fails_with(kRefused, {"twice"}, [&] { user->prepare_write(two_entries); }));
  EXPECT_TRUE(fails_with(kRefused, {"twice"}, [&] { user->prepare_read(two_entries); }));
  const Region half = owner->register_memory(theirs.data(), kSize / 2, {.writable = true});
  const std::vector<RegionCopies> one_memory = {
      {*local, *remote, {{0, 0, 10}}},
      {*local, user->import_region(half.descriptor()), {{50, 9, 20}}}};
  EXPECT_TRUE(fails_with(kRefused, {"twice"}, [&] { user->prepare_write(one_memory); }));
  const RemoteRegion grown = altered(half, [](auto& d) { d.size *= 2; });
  for (const Method method : {Method::Auto, Method::Pack}) {
    EXPECT_TRUE(fails_with(kRefused, {"outside"},
                           [&] { user->prepare_write(*local, grown, {whole}, {method}).run(); }));
    EXPECT_TRUE(fails_with(kRefused, {"outside"},
                           [&] { user->prepare_read(*local, grown, {whole}, {method}).run(); }));
  }
  expect_intact_and_serving();
}

TEST_P(TwoEndpoints, AStaleDescriptorFailsEvenIfItsMemoryIsRegisteredAgain) {
  Batch read = user->prepare_read(*local, *remote, {{0, 0, 64}});
  Batch write = user->prepare_write(*local, *remote, {whole});
  read.run();
  const RemoteRegion stale = *remote;
  region->close();
  region = owner->register_memory(theirs.data(), kSize, {.writable = true});
  remote = user->import_region(region->descriptor());
  EXPECT_TRUE(fails_with(kStale, {}, [&] { read.post({.notify = "done"}).wait(); }));
  EXPECT_TRUE(fails_with(kStale, {}, [&] { write.post({.notify = "done"}).wait(); }));
  EXPECT_TRUE(fails_with(kStale, {"stale"}, [&] { user->prepare_read(*local, stale, {whole}); }));
  EXPECT_TRUE(fails_with(kStale, {"stale"}, [&] { user->prepare_write(*local, stale, {whole}); }));
  expect_intact_and_serving();

  const std::string address = owner->address();
  owner->close();
  // Until it has seen the connection end, a reader finds only that the region is closed.
  ASSERT_TRUE(eventually([&] { return user->counters().at("peers") == 0; }));
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"the endpoint at " + address},
                         [&] { user->prepare_read(*local, *remote, {whole}); }));
  owner = make_endpoint("rxe0", {.listen = address});
  EXPECT_TRUE(fails_with(kStale, {}, [&] { user->prepare_write(*local, *remote, {whole}); }));
}

TEST_P(TwoEndpoints, ADamagedDescriptorIsRefused) {
  const std::string good = region->descriptor();
  for (std::size_t i = 0; i < good.size(); ++i) {
    std::string flipped = good;
    flipped[i] = static_cast<char>(flipped[i] ^ (1 << (i % 8)));
    for (const std::string& bad : {flipped, good.substr(0, i), good + good.substr(i)}) {
      ASSERT_TRUE(fails_with(kRefused, {"descriptor"},
                             [&] { static_cast<void>(user->import_region(bad)); }));
    }
  }
  Endpoint stranger = make_endpoint("rxe1", {.transport = {.token = "another token"}});
  EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {}, [&] {
    stranger.prepare_write(stranger.register_memory(ours.data(), kSize),
                           stranger.import_region(good), {whole});
  }));
  expect_intact_and_serving();
}

TEST_P(TwoEndpoints, AWriterThatItsOwnerCannotReachIsToldWhatToDo) {
  if (GetParam() != "tcp") GTEST_SKIP() << "only tcp never writes one-sidedly between hosts";
  // The wildcard leads to the owner's loopback port, but passes for another host's address.
  const RemoteRegion far = altered(*region, [](endpoint::Descriptor& d) {
    d.owner = VolumeId{7};
    d.address = "0.0.0.0" + d.address.substr(d.address.find(':'));
    d.host = 7;
  });
  EXPECT_TRUE(
      fails_with(kRefused, {"`listen`"}, [&] { user->prepare_write(*local, far, {whole}); }));
  user->prepare_read(*local, far, {whole}).run();
  EXPECT_TRUE(ours == original);
}

TEST_P(TwoEndpoints, NothingWritesToARegionOnceItIsClosed) {
  for (const Method method : {Method::Direct, Method::Pack}) {
    region = owner->register_memory(theirs.data(), kSize, {.writable = true});
    Batch write =
        user->prepare_write(*local, user->import_region(region->descriptor()), {whole}, {method});
    std::thread writer([&] {
      EXPECT_TRUE(fails_with(kStale, {}, [&] {
        for (write.run({.notify = "started"});;) write.run();
      }));
    });
    EXPECT_EQ(owner->notifications(kLong).size(), 1);
    region->close();
    std::ranges::copy(original, theirs.begin());
    writer.join();
    EXPECT_TRUE(theirs == original);
  }
}

TEST_P(TwoEndpoints, ACancelledWriteHasStoppedAndNotifiesOnlyIfItSucceeded) {
  Batch write = user->prepare_write(*local, *remote, {whole}, {Method::Pack});
  for (int round = 0; round < 12; ++round) {
    Handle<Report> posted = write.post({.notify = "done"});
    static_cast<void>(posted.done(Seconds(round * round * 2e-5)));
    posted.cancel();
    try {
      posted.wait();
      EXPECT_EQ(owner->notifications().size(), 1);
      EXPECT_TRUE(theirs == ours);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::Cancelled) << error.what();
      EXPECT_TRUE(error.partial() || theirs == original);
    }
    std::ranges::copy(original, theirs.begin());
  }
  user->notify(owner->address(), "last");
  EXPECT_EQ(owner->notifications().size(), 1);
  expect_intact_and_serving();
}

TEST_P(TwoEndpoints, AnOwnerConfirmsTheCancelOfAWriteThatItHasNotBegun) {
  if (GetParam() != "tcp") GTEST_SKIP() << "one transport will do";
  // Writes whose bytes never come: their sender's address takes connections, and says nothing.
  const FileDescriptor mute = net::open_listening_socket(net::resolve({"127.0.0.1"}).front());
  const endpoint::Descriptor target = endpoint::parse_descriptor(region->descriptor());
  endpoint::messages::AssistedWriteT stalled;
  endpoint::append_item(stalled, {1, target.id, {.run_length = 1}});
  stalled.sender = VolumeId{1};
  stalled.sender_address = net::SocketAddress::of_socket(mute.get()).numeric().text();
  stalled.sender_host = target.host;
  stalled.timeout_seconds = kLong.count();
  datapath::DataPath other({.transports = {"tcp"}});
  const auto peer = other.peer(target.peer());
  constexpr int kFetchThreads = 64;
  while (stalled.number++ < 2 * kFetchThreads) {
    peer->call(wire::Verb::AssistedWrite, net::encode(stalled), [](const net::Reply&) {});
  }
  endpoint::send_notification(other, target.peer(), "all are queued", Deadline(kLong));

  Batch write = user->prepare_write(*local, *remote, {whole});
  try {
    write.run({.timeout = Seconds(0.2)});
    ADD_FAILURE() << "the write did not wait";
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::Timeout) << error.what();
    EXPECT_FALSE(error.partial());
  }
  owner->close();
  EXPECT_TRUE(theirs == original);
}

TEST_P(TwoEndpoints, APostTimesOutWhileItWaitsForAThread) {
  constexpr int kPostThreads = 64;
  Batch write = user->prepare_write(*local, *remote, {{0, 0, 128 * kKiB}});
  std::promise<void> release;
  const std::shared_future<void> released = release.get_future().share();
  for (int held = 0; held < kPostThreads; ++held) {
    Handle<Report> posted = write.post();
    // The callback holds the post's thread, unless the post has already ended.
    posted.on_done([&held, released, here = std::this_thread::get_id()] {
      if (std::this_thread::get_id() == here) {
        --held;
      } else {
        released.wait();
      }
    });
    posted.wait(kLong);
  }

  Handle<Report> late = write.post({.timeout = Seconds(0.05)});
  Handle<Report> patient = write.post({.timeout = 2 * kLong});
  ASSERT_TRUE(late.done(kLong));
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"0.05 s"}, [&] { late.wait(); }));
  EXPECT_FALSE(patient.done());
  release.set_value();
  EXPECT_EQ(patient.wait(kLong).useful_bytes, 128 * kKiB);
}

TEST_P(TwoEndpoints, ClosingEndsWhatDependsOnItAndHandlesKeepTheRestAlive) {
  auto kept = std::make_shared<Bytes>(kSize);
  const std::weak_ptr<Bytes> watched = kept;
  std::uint8_t* data = kept->data();
  Region held = user->register_memory(data, kSize, {.owner = std::move(kept)});
  Batch read = user->prepare_read(held, *remote, {whole});
  std::array posted = {read.post(), read.post(), read.post()};
  held.close();
  EXPECT_TRUE(watched.expired());
  for (const auto& handle : posted) EXPECT_TRUE(handle.done(kLong));
  EXPECT_TRUE(fails_with(kRefused, {"closed"}, [&] { read.run(); }));
  EXPECT_TRUE(fails_with(kRefused, {"closed"}, [&] { user->prepare_read(held, *remote, {}); }));
  EXPECT_TRUE(fails_with(kRefused, {"another"}, [&] { user->prepare_read(*region, *remote, {}); }));

  Handle<Report> last = user->prepare_read(*local, *remote, {whole}).post();
  user.reset();
  local.reset();
  owner.reset();
  last.wait(kLong);
  EXPECT_TRUE(ours == original);
}

TEST_P(TwoEndpoints, BothSidesWriteToEachOtherAtOnce) {
  const Region back = user->register_memory(ours.data(), kSize, {.writable = true});
  const Bytes ours_before = ours;
  std::vector<Handle<Report>> posted;
  for (std::int64_t i = 0; i < 80; ++i) {
    const StridedCopy copy{i * 1000, kMiB + (i * 1000), 1000};
    posted.push_back(user->prepare_write(back, *remote, {copy}).post());
    posted.push_back(
        owner->prepare_write(*region, owner->import_region(back.descriptor()), {copy}).post());
  }
  for (auto& handle : posted) handle.wait(kLong);
  EXPECT_TRUE(theirs == after({{0, kMiB, 80'000}}, ours_before, original));
  EXPECT_TRUE(ours == after({{0, kMiB, 80'000}}, original, ours_before));
}

TEST_P(TwoEndpoints, AGpuRegionIsAPartOfItsAllocation) {
  if (!built_with_gpu()) GTEST_SKIP() << "this build has no GPU support";
  const TensorView near = blank_tensor({kSize / 4}, Storage::Gpu);
  const TensorView far = blank_tensor({kSize / 4}, Storage::Gpu);
  const Region near_region = user->register_memory(near.data, kSize);
  Region middle = owner->register_memory(static_cast<std::byte*>(far.data) + 512, kMiB, {true});
  const Region neighbour = owner->register_memory(far.data, 512);
  const RemoteRegion target = user->import_region(middle.descriptor());
  EXPECT_EQ(middle.device(), Device::cuda());
  const auto download = [](const TensorView& tensor) {
    Bytes bytes(kSize);
    gpu::copy_bytes(Device::cuda(), bytes.data(), tensor.data, kSize);
    return bytes;
  };
  gpu::copy_bytes(Device::cuda(), near.data, ours.data(), kSize);
  const Bytes sent = ours;
  const StridedCopy copy{16, 32, 96, {{500, 200, 100}}};
  const Bytes expected = after({{16, 544, 96, copy.loops}}, sent, original);
  for (const Region& from : {near_region, *local}) {
    gpu::copy_bytes(Device::cuda(), far.data, original.data(), kSize);
    user->prepare_write(from, target, {copy}).run();
    EXPECT_TRUE(download(far) == expected);
  }
  user->prepare_write(near_region, *remote, {whole}).run();
  EXPECT_TRUE(theirs == sent);
  Batch read = user->prepare_read(near_region, target, {{0, 0, kMiB}});
  read.run();
  EXPECT_TRUE(download(near) == after({{512, 0, kMiB}}, expected, sent));

  const RemoteRegion grown = altered(middle, [](auto& d) { d.size += 8; });
  EXPECT_TRUE(fails_with(kRefused, {"outside"},
                         [&] { user->prepare_write(*local, grown, {{0, kMiB, 8}}).run(); }));
  Batch write = user->prepare_write(*local, target, {{0, 0, kMiB}});
  middle.close();
  EXPECT_TRUE(fails_with(kStale, {}, [&] { read.run(); }));
  EXPECT_TRUE(fails_with(kStale, {}, [&] { write.run(); }));
  EXPECT_TRUE(download(far) == expected);
  user->close();
  owner->close();
}

INSTANTIATE_TEST_SUITE_P(Over, TwoEndpoints, ::testing::Values("local", "tcp", "verbs"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace shardwire::test
