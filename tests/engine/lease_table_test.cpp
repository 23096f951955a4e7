// A volume under more leases and digest requests than real readers could make in a test.
#include <future>
#include <thread>

#include "engine/records/record_keys.hpp"
#include "engine/volume/publisher.hpp"
#include "engine/volume/volume_core.hpp"
#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

class Leases : public Cluster {
 public:
  Leases() {
    const Part part = source_part("w", {8, 4});
    core.keys.put({&part, 1}, 0, {.copy = false}, deadline);
    const auto puts = core.directory->transact({.reads = {{"k/"}}}, deadline);
    publication = engine::record_keys::publication_in(puts.ranges.at(0).records.at(0).key);
  }

  void lease(std::uint64_t id) {
    core.leases->lease_keys(nullptr, {.lease = LeaseId{id}, .publications = {publication}}, {});
  }

  const Deadline deadline{Seconds(20)};
  engine::VolumeCore core{registry.address(), {}};
  PublicationId publication{};
};

TEST_F(Leases, OneTooManyIsRefused) {
  for (std::uint64_t id = 0; id < 16384; ++id) lease(id);
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"16384"}, [&] { client.get("w"); }));
  lease(0);
  const LeaseId first{0};
  core.leases->release(nullptr, {&first, 1});
  EXPECT_TRUE(holds({"", client.get("w")}, 1));
}

TEST_F(Leases, AReaderThatComesBetweenTheTwoOffersOfAVersionGetsIt) {
  const auto binding = std::make_shared<engine::Binding>(
      core.data_path, std::vector{source_part("w", {8, 4})}, ShareOptions{});
  const auto digests = std::make_shared<engine::PublicationDigests>(
      engine::ManifestPtr(binding, &binding->manifest()), 0, *core.data_path.transports());
  const auto guard = binding->guard(0, digests, nullptr, {ErrorCode::VerifyFailed, ""},
                                    engine::WriteGuard::Scope::Contents);
  const MemberId member{7};
  core.leases->open_member(member);
  core.leases->offer(PublicationId{1}, {.member = member, .version = 5, .copies_only = true},
                     binding, guard);
  core.leases->lease_share(nullptr, {.lease = LeaseId{1}, .member = member, .min_version = 5}, {});
  EXPECT_EQ(core.read_out().counters().at("leases_granted"), 0);
  core.leases->offer(PublicationId{2}, {.member = member, .version = 5}, binding, guard);
  EXPECT_EQ(core.read_out().counters().at("leases_granted"), 1);
}

TEST_F(Leases, AnOwnerThatIsSlowToCheckItsMemoryIsAskedOnce) {
  const auto owner = std::make_shared<engine::VolumeCore>(registry.address(), VolumeOptions{});
  engine::Publisher share(owner, "model", {source_part("w", {8, 4})}, {}, {});
  share.publish(1, {});
  const auto busy_until = Clock::now() + std::chrono::seconds(3);
  for (int thread = 0; thread < 64; ++thread) {
    owner->data_path.network().reactor->post_blocking(
        [busy_until] { std::this_thread::sleep_until(busy_until); });
  }
  Client patient(registry.address(), {.failover_after = Seconds(60)});
  EXPECT_TRUE(holds({"", patient.get("model/w")}, 1));
  EXPECT_EQ(owner->read_out().counters().at("leases_granted"), 1);
}

TEST_F(Leases, AnOwnerThatAnswersPingsButGrantsNothingIsReplaced) {
  const auto owner = std::make_shared<engine::VolumeCore>(registry.address(), VolumeOptions{});
  engine::Publisher stuck(owner, "model", {source_part("w", {8, 4})}, {}, {0, 2});
  Share replica = volume.share("model", {source_part("w", {8, 4})}, {1, 2});
  stuck.publish(1, {});
  replica.publish(1);
  std::promise<void> done;
  const std::shared_future<void> finished = done.get_future();
  for (int thread = 0; thread < 64; ++thread) {
    owner->data_path.network().reactor->post_blocking([finished] { finished.wait(); });
  }
  // Readers spread over replicas, so one of these asks the stuck owner first.
  const auto was_asked = [&] { return owner->read_out().counters().at("leases_granted") > 0; };
  for (int reader = 0; reader < 40 && !was_asked(); ++reader) {
    Client impatient(registry.address(), {.failover_after = Seconds(0.3)});
    EXPECT_NO_THROW(impatient.get(poisoned_part("model/w", {8, 4}), {Seconds(20)}));
  }
  EXPECT_TRUE(was_asked());
  done.set_value();
}

TEST_F(Leases, AQueuedDigestDoesNotOutlastThePatience) {
  std::promise<void> done;
  const std::shared_future<void> finished = done.get_future();
  for (int thread = 0; thread < 64; ++thread) {
    core.data_path.network().reactor->post_blocking([finished] { finished.wait(); });
  }
  lease(1);
  wire::DigestRequestT request;
  request.lease = LeaseId{1};
  core.leases->digest(nullptr, std::move(request), {});
  const ReleaseSignal released;
  core.leases->withdraw({&publication, 1}, {.until_released = released.hold()});
  EXPECT_TRUE(released.try_wait(deadline));
  done.set_value();
}

}  // namespace
}  // namespace shardwire::test
