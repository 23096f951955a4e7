// Which threads serve which devices.
#include <filesystem>
#include <fstream>
#include <future>

#include <fmt/core.h>

#include "tests/verbs/on_double.hpp"
#include "verbs/verbs.hpp"

namespace shardwire::test {
namespace {

/// A reader with four NICs, each on a network of its own with one owner.
class VerbsPoller : public OnDouble {
 protected:
  struct Owner {
    std::shared_ptr<transport::Transport> transport;
    std::shared_ptr<void> state;
    std::shared_ptr<transport::Channel> channel;
    Source source;
  };

  static Rig four_nics() {
    std::vector<nic::DeviceSpec> devices;
    for (int nic = 0; nic < 4; ++nic) {
      devices.push_back(nic::roce_device(fmt::format("reader_{}", nic), 1, nic));
      devices.push_back(nic::roce_device(fmt::format("owner_{}", nic), 2, nic));
    }
    nic::install(devices);
    return Rig({{"reader_0", "reader_1", "reader_2", "reader_3"}, {"owner_0"}});
  }

  static Owner connect_to(Rig& rig, int nic) {
    rig.owner = verbs::make_transport({fmt::format("owner_{}", nic)});
    rig.connect();
    return {rig.owner, rig.owner_state, rig.channel, rig.publish(kKiB)};
  }
};

TEST_F(VerbsPoller, AThreadStartsOnlyWithTheSecondNicInUse) {
  Rig rig = four_nics();
  std::vector<std::shared_ptr<transport::Transport>> owners;
  for (const char* name : {"owner_2", "owner_1"}) owners.push_back(verbs::make_transport({name}));
  const auto pollers = [] {
    int count = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      std::ifstream(task.path() / "comm") >> name;
      count += name == "shardwire-verbs" ? 1 : 0;
    }
    return count;
  };
  const Connected first = connect(*rig.reader, owners[0]);
  const Connected same_nic = connect(*rig.reader, owners[0]);
  EXPECT_TRUE(eventually([&] { return pollers() == 4; })) << "one for each transport";
  const Connected other_nic = connect(*rig.reader, owners[1]);
  EXPECT_TRUE(eventually([&] { return pollers() == 5; }));
}

TEST_F(VerbsPoller, ABusyThreadHoldsUpNoOtherNic) {
  Rig rig = four_nics();
  const Buffer target = rig.destination(kKiB);
  const Owner held = connect_to(rig, 0);
  const Owner other = connect_to(rig, 3);
  const auto entered = std::make_shared<std::promise<void>>();
  std::promise<void> release;
  const std::future<void> has_entered = entered->get_future();
  held.channel->read(
      {.segments = {{held.source.remote.get(), target.registration.get(), {.run_length = 8}}},
       .done = [entered, released = release.get_future().share()](const transport::Outcome&) {
         entered->set_value();
         released.wait();
       }});
  has_entered.wait();
  Read read = rig.start(other.source, target, {{.run_length = kKiB}});
  EXPECT_EQ(read.outcome.wait_for(Seconds(60)), std::future_status::ready);
  release.set_value();
  EXPECT_FALSE(read.outcome.get().error);
}

TEST_F(VerbsPoller, ADeadNicEndsOnlyItsOwnJobsWhicheverThreadServesIt) {
  for (const int dead : {0, 1}) {
    Rig rig = four_nics();
    const Buffer target = rig.destination(kKiB);
    std::vector<Owner> owners;
    for (const int nic : {0, 1}) owners.push_back(connect_to(rig, nic));
    nic::behave({.pace = nic::Pace::Stalled});
    std::vector<Read> reads;
    for (const Owner& owner : owners) {
      rig.channel = owner.channel;
      reads.push_back(rig.start(owner.source, target, {{.run_length = kKiB}}));
    }
    nic::kill_device(fmt::format("reader_{}", dead));
    EXPECT_EQ(code_of(reads[dead].outcome.get()), ErrorCode::PeerLost);
    nic::behave({});
    EXPECT_FALSE(reads[1 - dead].outcome.get().error);
  }
}

}  // namespace
}  // namespace shardwire::test
