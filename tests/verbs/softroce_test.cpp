// Cases that need a real kernel driver. Traffic never leaves the machine.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <optional>
#include <utility>

#include <gtest/gtest.h>

#include "core/limits.hpp"
#include "core/random.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"
#include "tests/verbs/rig.hpp"
#include "verbs/devices/hardware.hpp"

namespace shardwire::test {
namespace {

// The failure is fatal, or GoogleTest would run a fixture's test despite the skip that follows.
void fail_if_promised(const std::string& reason) {
  const char* promised = std::getenv("SHARDWIRE_TEST_RDMA");
  if (promised != nullptr && std::string_view(promised) == "1") {
    FAIL() << "SHARDWIRE_TEST_RDMA=1, but " << reason;
  }
}

std::vector<std::string> usable_ports() {
  std::vector<std::string> names;
  std::string reason = "no port is usable";
  try {
    for (const auto& port : verbs::open_hardware({}).addresses()) names.push_back(port.name);
  } catch (const Error& error) {
    reason = error.what();
  }
  if (names.empty()) fail_if_promised(reason);
  return names;
}

/// The guest cables rxe0 to rxe1, and rxe2 to rxe3.
bool in_guest() {
  return usable_ports() == std::vector<std::string>{"rxe0:1", "rxe1:1", "rxe2:1", "rxe3:1"} &&
         std::filesystem::exists("/sys/class/net/roce3");
}

class GuestCables : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!in_guest()) GTEST_SKIP() << "this needs the four devices of the Soft-RoCE guest";
  }

  static std::uint64_t read_some(const Cable& cable) {
    const Rig rig = connected_rig(cable);
    const Source source = rig.publish(64 * kKiB);
    const Buffer target = rig.destination(64 * kKiB);
    std::uint64_t reads = 0;
    for (int job = 0; job < 4; ++job) {
      reads += rig.read_exactly(source, target, {every_other_run(5, 5000)});
    }
    return reads;
  }
};

TEST_F(GuestCables, ReadsOverEveryDeviceByDefault) {
  EXPECT_EQ(read_some({}), 20);
}

TEST_F(GuestCables, FindsTheOneCabledPair) {
  EXPECT_EQ(read_some({.reader = {"rxe0", "rxe2"}, .owner = {"rxe3"}}), 20);
}

TEST_F(GuestCables, SaysWhyUncabledPortsCannotConnect) {
  Rig rig({.reader = {"rxe0", "rxe1"}, .owner = {"rxe2", "rxe3"}});
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"no RDMA path", "rxe0:1", "rxe3:1"},
                         [&] { rig.connect(); }));
}

/// A volume and a client that both of the guest's cables join.
class TwoRails : public GuestCables {
 public:
  void SetUp() override {
    GuestCables::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    registry.emplace();
    volume = Volume(registry->address(), {.transport = {{"verbs"}, {"rxe0", "rxe2"}}});
    client = Client(registry->address(), {{{"verbs"}, {"rxe1", "rxe3"}}});
  }

  void TearDown() override {
    if (repair.empty()) return;
    shell(repair);
    EXPECT_TRUE(eventually(in_guest));
  }

  static void shell(const std::string& line) {
    // NOLINTNEXTLINE(cert-env33-c): the lines are fixed, and run in a throwaway guest.
    EXPECT_EQ(std::system(line.c_str()), 0) << line;
  }

  static std::int64_t received(const std::string& link) {
    std::int64_t bytes = 0;
    std::ifstream("/sys/class/net/" + link + "/statistics/rx_bytes") >> bytes;
    return bytes;
  }

  Report read(std::int64_t mebibytes, const ReadOptions& options = {}) {
    Bytes source(mebibytes * kMiB);
    Bytes out(source.size());
    fill_random(source);
    const Shape shape = {std::ssize(source)};
    volume->put_batch({{"w", view_of(source, DType::UInt8, shape)}}, {.copy = false});
    Report report = client->get({"w", view_of(out, DType::UInt8, shape)}, options);
    EXPECT_TRUE(out == source);
    client->delete_key("w");
    return report;
  }

  /// Whether long reads come to use both rails.
  bool uses_both() {
    for (int turn = 0; turn < 40; ++turn) {
      const std::int64_t first = received("roce1");
      const std::int64_t second = received("roce3");
      read(12);
      if (received("roce1") - first > kMiB && received("roce3") - second > kMiB) return true;
    }
    return false;
  }

  std::optional<Registry> registry;
  std::optional<Volume> volume;
  std::optional<Client> client;
  std::string repair;
};

TEST_F(TwoRails, ARailThatLosesEveryPacketIsLeftOutUntilItComesBack) {
  shell("tc qdisc add dev roce2 root netem loss 100%");
  repair = "tc qdisc delete dev roce2 root";
  const std::int64_t before = received("roce1");
  for (int turn = 0; turn < 2; ++turn) EXPECT_EQ(read(12).wire_bytes, 12 * kMiB);
  EXPECT_GT(received("roce1") - before, 24 * kMiB);
  shell(std::exchange(repair, {}));
  EXPECT_TRUE(uses_both());
}

TEST_F(TwoRails, AReadFinishesOnTheOtherRailWhenOneGoesDown) {
  ASSERT_TRUE(uses_both());
  const std::int64_t before = received("roce3");
  // When the first job ends, some for both rails are still to be started.
  const auto cut = [&](std::uint64_t /*done*/, std::uint64_t /*total*/) {
    if (!repair.empty()) return;
    shell("ip link set roce2 down");
    repair = "ip link set roce2 up && ip route replace default dev roce2 table 12";
  };
  EXPECT_GT(read(48, {.progress = cut}).wire_bytes, 48 * kMiB) << "some bytes came twice";
  EXPECT_GT(received("roce3") - before, kMiB) << "the rail was in use until then";
}

[[noreturn]] void register_past_the_limit(const Cable& cable) noexcept {
  constexpr uid_t kNobody = 65534;
  const rlimit limit{.rlim_cur = 2 * kMiB, .rlim_max = 2 * kMiB};
  if (::setrlimit(RLIMIT_MEMLOCK, &limit) != 0 || (::geteuid() == 0 && ::setuid(kNobody) != 0)) {
    std::_Exit(2);
  }
  const Rig rig = connected_rig(cable);
  const auto refused =
      fails_with(ErrorCode::LimitExceeded, {"needs 3.00 MiB", "is 2.00 MiB", "ulimit -l"},
                 [&] { return rig.publish(3 * kMiB); });
  std::cerr << refused.message();
  rig.read_exactly(rig.publish(kKiB), rig.destination(kKiB), {{.run_length = kKiB}});
  std::_Exit(refused ? 0 : 1);
}

TEST(LockedMemory, AnOrdinaryUserLearnsTheLimitTheNeedAndTheRemedy) {
  const std::optional<Cable> cable = prepare_cable();
  if (!cable) GTEST_SKIP() << "there is no RDMA device; `./dev softroce` provides some";
  // A death test would need to write to /tmp, which the guest cannot.
  const pid_t child = ::fork();
  if (child == 0) register_past_the_limit(*cable);
  int status = -1;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace

std::optional<Cable> prepare_cable() {
  const std::vector<std::string> ports = usable_ports();
  if (ports.empty()) return std::nullopt;
  if (in_guest()) return Cable{.reader = {"rxe0:qps=1"}, .owner = {"rxe1"}};
  return Cable{.reader = {ports.front() + ":qps=1"}, .owner = {ports.front()}};
}

void check_aftermath() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    const std::string file = std::filesystem::read_symlink(entry, closed);
    EXPECT_EQ(file.find("infiniband"), std::string::npos) << "still open: " << file;
  }
}

}  // namespace shardwire::test
