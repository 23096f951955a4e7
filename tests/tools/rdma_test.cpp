// The command over real verbs devices.
#include <algorithm>
#include <cstdlib>
#include <deque>
#include <filesystem>

#include <gtest/gtest.h>

#include "tests/tools/command.hpp"
#include "tests/tools/files.hpp"

namespace shardwire::test {
namespace {

/// Whether this is the guest of `./dev softroce`, where a cable joins rxe0 to rxe1.
bool has_cable() {
  return std::filesystem::exists("/sys/class/infiniband/rxe1") &&
         std::filesystem::exists("/sys/class/net/roce1");
}

Arguments verbs_on(const std::string& guest_device) {
  const Arguments verbs = {"--transport", "verbs"};
  return has_cable() ? verbs + Arguments{"--devices", guest_device} : verbs;
}

struct LinkCounters {
  std::int64_t bytes = 0;
  std::int64_t packets = 0;
  std::int64_t repeated_requests = 0;
};

LinkCounters received_by_reader() {
  const auto counter = [](const std::string& path) {
    return std::stoll(read_file("/sys/class/" + path));
  };
  return {counter("net/roce1/statistics/rx_bytes"), counter("net/roce1/statistics/rx_packets"),
          counter("infiniband/rxe0/ports/1/hw_counters/duplicate_request")};
}

class OverRdma : public ::testing::Test {
 public:
  void SetUp() override {
    const CommandResult doctor = run_command(Arguments{"doctor"} + verbs_on("rxe0"));
    if (doctor.status == 0) return;
    const char* required = std::getenv("SHARDWIRE_TEST_RDMA");
    ASSERT_STRNE(required, "1") << doctor.out;
    GTEST_SKIP() << doctor.out;
  }

  void serve_by_rows() {
    model["wide"] = random_tensor("F32", 4, {65, 8192});
    model["narrow"] = random_tensor("BF16", 2, {300, 768});
    write_file(folder / "model.safetensors", encode_safetensors(model));
    address = servers.emplace_back(Arguments{"registry"}).ready_address();
    for (const char* rank : {"0", "1"}) {
      servers.emplace_back(Arguments{"serve", folder.path(), "--name", "m", "--registry", address,
                                     "--layout", "2:S(0)", "--rank", rank} +
                           verbs_on("rxe0"));
    }
    for (Command& server : servers) server.ready_address();
  }

  Fields get_columns(int rank, const std::string& method) {
    Fields report = run_command(Arguments{"get", "m", "--registry", address, "--layout", "4:S(1)",
                                          "--rank", std::to_string(rank), "--method", method, "-o",
                                          folder / "out", "--json"} +
                                verbs_on("rxe1"))
                        .record();
    EXPECT_EQ(report.at("transport"), "verbs");
    EXPECT_TRUE(read_safetensors(folder / "out") == shard_of(model, 1, 4, rank)) << method;
    return report;
  }

  FileTensors model = awkward_model();
  ScratchFolder folder;
  std::deque<Command> servers;
  std::string address;
};

TEST_F(OverRdma, EveryMethodReshardsBitForBit) {
  serve_by_rows();
  get_columns(0, "auto");
  EXPECT_EQ(get_columns(1, "direct").at("method"), "direct");
  EXPECT_NE(get_columns(2, "span").at("method").find("span"), std::string::npos);
  EXPECT_NE(get_columns(3, "pack").at("method").find("pack"), std::string::npos);
}

TEST_F(OverRdma, TheLinkCarriesOnlyTheUsefulBytes) {
  if (!has_cable()) GTEST_SKIP() << "the link's counters are read only in the Soft-RoCE guest";
  serve_by_rows();
  LinkCounters before;
  LinkCounters after;
  Fields report;
  // When a busy host stalls the guest, the device times out and fetches some packets twice.
  for (int attempt = 0; attempt < 10; ++attempt) {
    before = received_by_reader();
    report = get_columns(1, "direct");
    after = received_by_reader();
    if (after.repeated_requests == before.repeated_requests) break;
  }

  std::int64_t useful = 0;
  for (const auto& [name, tensor] : shard_of(model, 1, 4, 1)) useful += std::ssize(tensor.bytes);
  EXPECT_EQ(std::stoll(report.at("useful_bytes")), useful);
  EXPECT_EQ(std::stoll(report.at("wire_bytes")), useful);

  // Ethernet, IPv4, UDP, BTH and ICRC are in every packet. Some add an AETH and padding.
  constexpr std::int64_t kHeaderBytes = 14 + 20 + 8 + 12 + 4;
  constexpr std::int64_t kOptionalBytes = 4 + 3;
  // Version checks, path probes and neighbour discovery.
  constexpr std::int64_t kOtherBytes = 16384;
  const std::int64_t packets = after.packets - before.packets;
  const std::int64_t payload = after.bytes - before.bytes - (packets * kHeaderBytes);
  EXPECT_GE(payload, useful);
  EXPECT_LE(payload, useful + (packets * kOptionalBytes) + kOtherBytes);
}

TEST_F(OverRdma, BenchPostsWhatPlanForetells) {
  const Arguments reshard = {"--shape", "64x768", "--tensors", "2",        "--from", "2:S(0)",
                             "--to",    "4:S(1)", "--json",    "--method", "direct"};
  Arguments bench = Arguments{"bench", "--iterations", "2"} + reshard + verbs_on("rxe1");
  if (has_cable()) bench = bench + Arguments{"--volume-devices", "rxe0"};
  const Fields measured = run_command(bench).record();
  const Fields planned = run_command(Arguments{"plan", "--transport", "verbs"} + reshard).record();
  for (const char* field : {"transport", "method", "useful_bytes", "wire_bytes", "operations"}) {
    EXPECT_EQ(measured.at(field), planned.at(field)) << field;
  }
  EXPECT_EQ(measured.at("verified"), "true");
}

TEST_F(OverRdma, TheSelfTestPassesWithEveryMethod) {
  const auto lines =
      run_command(Arguments{"doctor", "--self-test", "--json"} + verbs_on("rxe0")).records();
  const auto passed = std::ranges::count_if(lines, [](const Fields& line) {
    return line.at("type") == "self_test" && line.at("result") == "passed";
  });
  EXPECT_GE(passed, 8);
}

}  // namespace
}  // namespace shardwire::test
