#include "registry/directory.hpp"

#include <future>

#include <gtest/gtest.h>

#include "net/connection.hpp"
#include "shardwire/registry.hpp"

namespace shardwire::registry {
namespace {

class Directories : public ::testing::Test {
 public:
  std::shared_ptr<Directory> open() const { return open_directory(server.address(), network); }

  std::vector<std::string> keys(const Range& range, std::uint64_t epoch = 0) {
    const Result result = directory->transact({.reads = {range}, .epoch = epoch}, deadline);
    std::vector<std::string> found;
    for (const Record& record : result.ranges[0].records) found.push_back(record.key);
    return found;
  }

  Registry server{{.token = "secret"}};
  net::Network network{std::make_shared<net::Reactor>(1), "secret"};
  std::shared_ptr<Directory> directory = open();
  Deadline deadline{Seconds(60)};

  void TearDown() override { network.reactor->stop(); }
};

using Keys = std::vector<std::string>;

TEST_F(Directories, ReadsRangesAndOnlyWhatChanged) {
  const Result first =
      directory->transact({.writes = {{"a", {1}}, {"ab", {2}}, {"b", {3}}}}, deadline);
  directory->transact({.writes = {{"ac", {4}}}}, deadline);
  EXPECT_EQ(keys({"a"}), (Keys{"a", "ab", "ac"}));
  EXPECT_EQ(keys({"a", false}), Keys{"a"});
  EXPECT_EQ(keys({"a", true, first.revision}, first.epoch), Keys{"ac"});
  EXPECT_EQ(keys({"a", true, first.revision}, first.epoch + 1).size(), 3);
  directory->transact({.erases = {{"a"}}}, deadline);
  EXPECT_EQ(keys({""}), Keys{"b"});
}

TEST_F(Directories, AFailedConditionChangesNothing) {
  const Transaction create{.conditions = {{"lock"}}, .writes = {{"lock/1", {}}}};
  const Result created = directory->transact(create, deadline);
  EXPECT_TRUE(created.committed);
  EXPECT_FALSE(
      directory->transact({.conditions = {{"lock"}}, .erases = {{""}}}, deadline).committed);
  EXPECT_EQ(keys({""}).size(), 1);
  const Transaction swap{.conditions = {{"lock/1", false, created.revision}}, .erases = {{""}}};
  EXPECT_TRUE(directory->transact(swap, deadline).committed);
  EXPECT_TRUE(keys({""}).empty());
}

TEST_F(Directories, RecordsEndWithTheirWriterUnlessDurable) {
  auto writer = open();
  writer->transact({.writes = {{"k/durable", {}, true}, {"k/own", {}}, {"k/taken", {}}}}, deadline);
  const Result seen =
      directory->transact({.writes = {{"k/taken", {}}}, .reads = {{"k/"}}}, deadline);
  auto change =
      std::async(std::launch::async, [&] { directory->await_change({{"k/"}}, seen, deadline); });
  writer->transact({.writes = {{"elsewhere", {}}}}, deadline);
  EXPECT_EQ(change.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  writer.reset();
  change.get();
  EXPECT_EQ(keys({""}), (Keys{"k/durable", "k/taken"}));
}

}  // namespace
}  // namespace shardwire::registry
