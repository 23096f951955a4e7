// The subcommands that need no registry, and wrong usage.
#include <csignal>
#include <filesystem>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "tests/tools/command_assertions.hpp"
#include "tests/tools/files.hpp"

namespace shardwire::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::Pair;

/// The reader wants 3 x 256 runs of 384 bytes.
Arguments columns(const std::string& subcommand, const Arguments& more = {}) {
  return Arguments{subcommand, "--shape", "256x768", "--dtype", "bf16",   "--tensors", "3",
                   "--from",   "2:S(0)",  "--to",    "4:S(1)",  "--rank", "3"} +
         more;
}
constexpr const char* kUsefulBytes = "294912";

/// The parent of a process that is running, else 0.
pid_t parent_of(const std::string& pid) {
  const std::string status = read_file(fmt::format("/proc/{}/status", pid));
  const std::size_t field = status.find("PPid:");
  if (field == std::string::npos || status.find("(zombie)") != std::string::npos) return 0;
  return std::stoi(status.substr(field + 5));
}

std::vector<std::string> children_of(pid_t parent) {
  std::vector<std::string> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    if (parent_of(entry.path().filename()) == parent) children.push_back(entry.path().filename());
  }
  return children;
}

TEST(Usage, VersionAndHelp) {
  EXPECT_THAT(run_command({"--version"}).out, ContainsRegex("^shardwire [0-9]+\\.[0-9]+\\.[0-9]+"));
  const CommandResult help = run_command({"--help"});
  EXPECT_EQ(help.status, 0);
  for (const char* name : {"demo", "registry", "serve", "get", "ls", "plan", "bench", "doctor"}) {
    EXPECT_THAT(help.out, HasSubstr(name));
    EXPECT_THAT(run_command({name, "--help"}).out, HasSubstr("--json"));
  }
}

TEST(Usage, MistakesExitWithTwo) {
  const Arguments get = {"get", "m", "--registry", "127.0.0.1:0", "-o", "unused"};
  const Arguments plan = {"plan", "--shape", "4x4", "--from", "2:S(0)"};
  const std::map<Arguments, std::string> cases = {
      {{}, "a command is required"},
      {{"fetch"}, "fetch"},
      {{"ls"}, "--registry"},
      {{"ls", "--registry", ""}, "--registry"},
      {{"ls", "--registry", "127.0.0.1:0", "--token", "secret"}, "--token"},
      {{"ls", "--registry", "127.0.0.1"}, "--registry"},
      {{"registry", "--listen", "127.0.0.1:65536"}, "--listen"},
      {{"serve", "unused", "--name", "m", "--registry", "127.0.0.1:0", "--layout", "1:R",
        "--listen", "127.0.0.1"},
       "--listen"},
      {get + Arguments{"--devices", "mlx5_0,mlx5_1:first"}, "--devices"},
      {columns("bench", {"--volume-devices", "mlx5_0:sl=16"}), "--volume-devices"},
      {get + Arguments{"--slice", ":", "--layout", "2:R"}, "excludes"},
      {get + Arguments{"--rank", "1"}, "--layout"},
      {get + Arguments{"--layout", "2:R", "--rank", "2"}, "ranks 0 to 1"},
      {get + Arguments{"--slice", "::2"}, "step"},
      {get + Arguments{"--method", "fast"}, "--method"},
      {get + Arguments{"--transport", "rdma"}, "--transport"},
      {get + Arguments{"--timeout", "-1"}, "--timeout"},
      {plan + Arguments{"--to", "2x2:S(0)"}, "--to"},
      {plan + Arguments{"--to", "2:R", "--rank", "2"}, "ranks 0 to 1"},
      {plan + Arguments{"--to", "2:R", "--dtype", "f17"}, "--dtype"},
      {columns("bench", {"--iterations", "0"}), "--iterations"}};
  for (const auto& [arguments, words] : cases) {
    EXPECT_TRUE(exits_with(2, {words}, run_command(arguments)));
  }
}

TEST(Demo, EachReaderMovesAQuarterOfTheModel) {
  const std::vector<Fields> readers = run_command({"demo", "--json"}).records();
  ASSERT_EQ(readers.size(), 4);
  for (const Fields& reader : readers) {
    EXPECT_EQ(reader.at("verified"), "true");
    EXPECT_NEAR(std::stod(reader.at("wire_bytes")) / std::stod(reader.at("whole_bytes")), 0.25,
                0.01);
  }
  const CommandResult shown = run_command({"demo", "--transport", "tcp"});
  EXPECT_THAT(shown.out, ContainsRegex("whole model .* MiB.*reader 3 .* MiB.* tcp.*verified"));
  EXPECT_THAT(shown.err, IsEmpty());
}

TEST(Plan, CountsTheTrafficOfEachMethod) {
  const auto plan = [](const std::string& method) {
    return run_command(columns("plan", {"--transport", "verbs", "--method", method, "--json"}))
        .record();
  };
  const Fields direct = plan("direct");
  EXPECT_EQ(direct.at("transport"), "verbs");
  EXPECT_EQ(direct.at("useful_bytes"), kUsefulBytes);
  EXPECT_EQ(direct.at("wire_bytes"), kUsefulBytes);
  EXPECT_EQ(direct.at("operations"), "768");
  EXPECT_EQ(direct.at("staging_bytes"), "0");
  EXPECT_GT(std::stod(plan("span").at("wire_bytes")), 3 * std::stod(kUsefulBytes));
  EXPECT_EQ(plan("pack").at("wire_bytes"), kUsefulBytes);
  EXPECT_NE(plan("auto").at("method"), "direct");
}

TEST(Plan, ListsOnlyTheSourcesThatItNeeds) {
  const Arguments plan = {"plan", "--shape", "5x3", "--from", "4:S(0)", "--to", "8:S(0)", "--rank"};
  const std::string table = run_command(plan + Arguments{"4"}).out;
  EXPECT_THAT(table, HasSubstr("\nrank 2 "));
  EXPECT_THAT(table, ::testing::Not(HasSubstr("\nrank 1 ")));
  const Fields nothing = run_command(plan + Arguments{"7", "--json"}).record();
  EXPECT_EQ(nothing.at("transport"), "none");
  EXPECT_EQ(nothing.at("useful_bytes"), "0");
}

TEST(Bench, MovesWhatPlanForetells) {
  for (const std::string transport : {"local", "tcp"}) {
    for (const std::string method : {"auto", "direct", "span", "pack"}) {
      const Arguments flags = {"--transport", transport, "--method", method, "--json"};
      const Fields planned = run_command(columns("plan", flags)).record();
      const Fields measured =
          run_command(columns("bench", flags + Arguments{"--iterations", "2"})).record();
      for (const char* field : {"transport", "method", "useful_bytes", "wire_bytes"}) {
        EXPECT_EQ(measured.at(field), planned.at(field)) << transport << ' ' << method;
      }
      EXPECT_EQ(measured.at("useful_bytes"), kUsefulBytes);
      EXPECT_EQ(measured.at("verified"), "true");
      const double rate =
          std::stod(kUsefulBytes) / std::stod(measured.at("transfer_seconds")) / 1e9;
      EXPECT_NEAR(std::stod(measured.at("gb_per_s")), rate, rate / 1000);
    }
  }
}

TEST(Bench, ReadsTheCallersMemory) {
  const CommandResult result = run_command(columns("bench", {"--memory", "caller"}));
  EXPECT_EQ(result.status, 0) << result.err;
  EXPECT_THAT(result.out, ContainsRegex("GB/s \\(median of 10.*verified"));
}

TEST(Bench, RefusesWhatCannotRun) {
  EXPECT_TRUE(exits_with(1, {"GPU"}, run_command(columns("bench", {"--memory", "cuda"}))));
  EXPECT_TRUE(exits_with(
      1, {"volume 0"},
      run_command(columns("bench", {"--transport", "verbs", "--volume-devices", "absent0"}))));
  const Arguments whole = {"--from", "1:R", "--to", "1:R", "--shape"};
  EXPECT_TRUE(exits_with(1, {"this machine has"},
                         run_command(Arguments{"bench"} + whole + Arguments{"99999999x99999999"})));
  for (const char* subcommand : {"plan", "bench"}) {
    EXPECT_TRUE(exits_with(
        1, {"overflows"},
        run_command(Arguments{subcommand} + whole + Arguments{"2147483648x2147483648"})));
  }
}

TEST(Bench, ItsVolumesDieWithIt) {
  for (const int signal : {SIGINT, SIGKILL}) {
    Command bench(columns("bench", {"--iterations", "1000000"}));
    std::vector<std::string> volumes;
    wait_until("two volumes", [&] { return (volumes = children_of(bench.pid())).size() == 2; });
    bench.signal(signal);
    EXPECT_EQ(bench.wait().status, signal == SIGINT ? 1 : -SIGKILL);
    EXPECT_NO_THROW(wait_until("the volumes to end", [&] {
      return parent_of(volumes[0]) == 0 && parent_of(volumes[1]) == 0;
    }));
  }
}

TEST(Doctor, TriesEveryTransport) {
  const std::vector<Fields> lines = run_command({"doctor", "--json"}).records();
  ASSERT_EQ(lines.size(), 4);
  std::map<std::string, std::string> works;
  for (std::size_t i = 0; i < 3; ++i) works[lines[i].at("transport")] = lines[i].at("works");
  EXPECT_THAT(works, ElementsAre(Pair("local", "true"), Pair("tcp", "true"), Key("verbs")));
  EXPECT_TRUE(lines[3].contains("memlock_bytes"));
}

TEST(Doctor, FailsIfANamedDeviceDoes) {
  const CommandResult result = run_command({"doctor", "--devices", "absent0"});
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.out, ContainsRegex("verbs +does not work: .*(device|libibverbs).*tcp +works"));
  EXPECT_THAT(result.err, HasSubstr("not working here: verbs"));
}

TEST(Doctor, FailsIfANamedTransportDoes) {
  EXPECT_EQ(run_command({"doctor", "--transport", "tcp"}).status, 0);
  const CommandResult result =
      run_command({"doctor", "--transport", "tcp,verbs", "--devices", "absent0"});
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.out, ContainsRegex("tcp +works.*verbs +does not work: .*memlock"));
}

}  // namespace
}  // namespace shardwire::test
