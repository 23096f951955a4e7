// The subcommands that need no registry, and wrong usage.
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "net/auth/token.hpp"
#include "tests/support/sysfs.hpp"
#include "tests/tools/command_assertions.hpp"
#include "tests/tools/files.hpp"
#include "tools/bench/cases.hpp"
#include "tools/bench/remote.hpp"
#include "tools/cli/machine.hpp"
#include "tools/synthetic/pattern.hpp"
#include "tools/synthetic/plain_streams.hpp"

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

TEST(PackedTypes, AShapeCountsWhatTheDTypeNames) {
  const auto run = [](const Arguments& first, const char* shape, const char* dtype) {
    return run_command(first + Arguments{"--dtype", dtype, "--shape", shape, "--from", "2:S(0)",
                                         "--to", "4:S(1)", "--json"});
  };
  const std::map<std::string, std::string> whole_bytes = {
      {"F4", "128"},      {"float4_e2m1fn_x2", "256"}, {"fp6_e2m3", "192"},    {"F6_E3M2", "192"},
      {"F8_E8M0", "256"}, {"float6_e2m3fn_x4", "768"}, {"torch.bits16", "512"}};
  for (const Arguments& command : {Arguments{"plan"}, Arguments{"bench", "--iterations", "1"}}) {
    for (const auto& [dtype, bytes] : whole_bytes) {
      const Fields report = run(command, "8x32", dtype.c_str()).record();
      EXPECT_EQ(report.at("whole_bytes"), bytes) << dtype;
      EXPECT_EQ(4 * std::stoi(report.at("useful_bytes")), std::stoi(bytes)) << dtype;
    }
    EXPECT_TRUE(exits_with(2, {"4:S(1)", "packed byte"}, run(command, "8x12", "F4")));
    EXPECT_TRUE(exits_with(2, {"[8, 6]", "multiple of 4"}, run(command, "8x6", "F6_E2M3")));
  }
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
      {{"get", "m", "--registry", "127.0.0.1:0", "-o", "-"}, "standard output"},
      {get + Arguments{"--rank", "1"}, "--layout"},
      {get + Arguments{"--layout", "2:R", "--rank", "2"}, "ranks 0 to 1"},
      {get + Arguments{"--slice", "::2"}, "step"},
      {get + Arguments{"--method", "fast"}, "--method"},
      {get + Arguments{"--transport", "rdma"}, "--transport"},
      {get + Arguments{"--timeout", "-1"}, "--timeout"},
      {plan + Arguments{"--to", "2x2:S(0)"}, "--to"},
      {plan + Arguments{"--to", "2:R", "--rank", "2"}, "ranks 0 to 1"},
      {plan + Arguments{"--to", "2:S(2)"}, "--to: the layout 2:S(2) names a dim"},
      {plan + Arguments{"--to", "2:R", "--dtype", "f17"}, "--dtype"},
      {columns("bench", {"--iterations", "0"}), "--iterations"},
      {{"bench", "--shape", "4x4", "--from", "1:R"}, "--to"},
      {{"bench", "--from", "1:R"}, "--shape"},
      {{"bench", "--case", "dense"}, "contiguous, moe"},
      {{"bench", "--case", "moe", "--rank", "4"}, "ranks 0 to 3"},
      {{"bench", "--sizes", "1M:4K"}, "range"},
      {{"bench", "--runs", "4X"}, "--runs"},
      {{"bench", "--json", "--csv"}, "excludes"},
      {{"bench", "--gpu", "1"}, "--memory cuda"},
      {{"bench", "--listen", "127.0.0.1:0", "--case", "moe"}, "excludes --case"}};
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
  const Fields ucx =
      run_command(columns("plan", {"--transport", "ucx", "--method", "direct", "--json"})).record();
  EXPECT_EQ(ucx.at("operations"), "768");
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

TEST(Plan, CountsJobsAsTheyGrowAndStraddleTensors) {
  for (const Arguments& size :
       {Arguments{"--shape", "5120x8192"}, Arguments{"--shape", "1024x768", "--tensors", "28"}}) {
    const Arguments flags = size + Arguments{"--from", "1:R", "--to", "1:R", "--json"};
    const Arguments bench = {"bench", "--iterations", "1", "--no-ceiling"};
    EXPECT_EQ(run_command(Arguments{"plan"} + flags).record().at("operations"),
              run_command(bench + flags).record().at("operations"))
        << size[1];
  }
}

TEST(Bench, ReadsTheCallersMemory) {
  const CommandResult result = run_command(columns("bench", {"--memory", "caller"}));
  EXPECT_EQ(result.status, 0) << result.err;
  EXPECT_THAT(result.out, ContainsRegex("GB/s \\(median of 10.*verified"));
}

// The plain copies are verified as the pulls are, so odd layouts test them too.
TEST(Bench, ShowsTheFastestPlainWayAsTheCeiling) {
  const Arguments odd = {"bench",     "--shape", "3x1100x37", "--from", "2x2:S(1),R",   "--to",
                         "3:S(2)",    "--rank",  "2",         "--json", "--iterations", "2",
                         "--readers", "2",       "--tensors", "2"};
  const std::map<Arguments, std::string> ways = {
      {{"--memory", "volume"}, "memcpy + prefetch"},
      {{"--memory", "caller"}, "process_vm_readv of rows"},
      {{"--transport", "tcp"}, "plain sockets"}};
  for (const auto& [flags, way] : ways) {
    const Fields line = run_command(odd + flags).record();
    // Ranks 2 and 0 want 11 and 13 columns.
    EXPECT_EQ(std::stoi(line.at("useful_bytes")), 2 * 3 * 1100 * (11 + 13) * 2);
    EXPECT_THAT(line.at("ceilings"), HasSubstr(way));
    EXPECT_THAT(line.at("ceilings"), ::testing::StartsWith("{\"" + line.at("ceiling") + '"'));
    const double ratio = std::stod(line.at("gb_per_s")) / std::stod(line.at("ceiling_gb_per_s"));
    EXPECT_NEAR(std::stod(line.at("ceiling_ratio")), ratio, ratio / 1000);
    EXPECT_GE(std::stod(line.at("transfer_p99_seconds")), std::stod(line.at("transfer_seconds")));
    EXPECT_GT(std::stod(line.at("register_seconds")), 0);
  }
  EXPECT_EQ(run_command(odd + Arguments{"--no-ceiling"}).record().at("ceiling_ratio"), "null");
}

TEST(Bench, ComparesGpuMemoryWithTheDriversCopies) {
#ifdef SHARDWIRE_CUDA_DOUBLE
  const auto on_double = [](const Arguments& more) {
    const Arguments flags = {"--memory", "cuda", "--iterations", "1", "--json"};
    return run_on_gpu_double(columns("bench", flags + more)).record();
  };
  const Fields local = on_double({});
  EXPECT_EQ(local.at("transport"), "local");
  EXPECT_EQ(local.at("useful_bytes"), kUsefulBytes);
  EXPECT_THAT(local.at("ceilings"), HasSubstr("\"cuMemcpy\""));
  EXPECT_THAT(local.at("ceilings"), HasSubstr("cuMemcpy2DAsync"));
  EXPECT_THAT(on_double({"--transport", "tcp"}).at("ceiling"), HasSubstr("plain socket"));
#else
  GTEST_SKIP() << "this build has no GPU support";
#endif
}

TEST(Bench, TimesEachKindOfUpdate) {
  const Arguments updates = {"bench",  "--updates", "--shape", "256x256",      "--from",
                             "2:S(0)", "--to",      "2:S(1)",  "--iterations", "1"};
  std::map<std::string, double> wire;
  for (const Fields& line : run_command(updates + Arguments{"--json"}).records()) {
    wire[line.at("update")] = std::stod(line.at("wire_bytes")) / std::stod(line.at("worker_bytes"));
    EXPECT_GT(std::stod(line.at("pause_seconds")), 0);
  }
  EXPECT_EQ(wire.size(), 12);
  EXPECT_EQ(wire.at("snapshot, stuck worker"), 1);
  EXPECT_EQ(wire.at("held version"), 0);
  EXPECT_NEAR(wire.at("stage, delta 2%"), 0.04, 0.01);
  EXPECT_NEAR(wire.at("fp8"), 0.5, 0.001);
  EXPECT_LT(wire.at("fp8, delta 2%"), 0.03);
  EXPECT_THAT(run_command(updates).out, ContainsRegex("delta 100% +local delta +1.000x"));
  EXPECT_THAT(run_command(updates + Arguments{"--dtype", "float32"}).err, HasSubstr("bfloat16"));
}

TEST(Bench, RunsNamedCasesAndSweepsInEveryFormat) {
  const Arguments sweep = {"bench",  "--case", "moe,small", "--sizes", "1000,512K:1M",
                           "--runs", "4K",     "--tensors", "1",       "--iterations",
                           "1"};
  std::vector<std::string> cases;
  for (const Fields& line : run_command(sweep + Arguments{"--json"}).records()) {
    cases.push_back(line.at("case") + '=' + line.at("useful_bytes"));
  }
  EXPECT_THAT(cases, ElementsAre("moe=786432", "small=16384", "size 1000=1000", "size 512K=524288",
                                 "size 1M=1048576", "runs 4K=2097152"));
  const Arguments two = {"bench", "--sizes", "1K:2K", "--iterations", "1"};
  EXPECT_THAT(run_command(two).out,
              ContainsRegex("^case .*p99 +GB/s +ceiling.*\nsize 1K .*\nsize 2K .*verified"));
  EXPECT_THAT(run_command(two + Arguments{"--csv"}).out,
              ::testing::MatchesRegex("case,transport,method,useful_bytes,[a-z0-9_,]*\n"
                                      "size 1K,local,direct,1024,.*,\"\\{\"\".*\\}\",.*,1:R\n"
                                      "size 2K,local,direct,2048,[^\n]*\n"));
}

TEST(Bench, SizesItsCasesPastTheCaches) {
  const std::vector<tools::bench::Case> cases = tools::bench::choose_cases({});
  ASSERT_EQ(cases.size(), 2);
  const std::int64_t wanted = std::min(4 * tools::cache_bytes(), tools::installed_memory() / 32);
  EXPECT_GE(whole_bytes(cases[0].reshard), wanted);
  EXPECT_EQ(cases[1].name, "moe");
  EXPECT_GE(whole_bytes(cases[1].reshard) / 4, wanted);
}

TEST(Bench, ListensForAnotherHost) {
  Command listener({"bench", "--listen", "127.0.0.1:0"});
  const std::string address = listener.ready_address();
  const Arguments connect = {"--connect",    address, "--transport", "tcp",
                             "--iterations", "2",     "--json"};

  EXPECT_THAT([&] { tools::bench::PlainSocket::dial(address, "other", Deadline(kDefaultTimeout)); },
              ::testing::ThrowsMessage<Error>(HasSubstr("tokens differ: this process was given")));
  EXPECT_TRUE(exits_with(1, {address, "volume 0"},
                         run_command(columns("bench", {"--connect", address, "--transport", "verbs",
                                                       "--volume-devices", "absent0"}))));
  EXPECT_TRUE(exits_with(1, {address, "the volumes need"},
                         run_command(Arguments{"bench", "--shape", "1048576x134217728", "--from",
                                               "1:R", "--to", "1048576:S(0)"} +
                                     connect)));
  const std::vector<Fields> lines =
      run_command(Arguments{"bench", "--case", "moe", "--sizes", "4K", "--tensors", "1"} + connect)
          .records();
  ASSERT_EQ(lines.size(), 2);
  EXPECT_EQ(lines[0].at("useful_bytes"), "786432");
  EXPECT_THAT(lines[1].at("ceiling"), HasSubstr("plain socket"));
  wait_until("the volumes to end", [&] { return children_of(listener.pid()).empty(); });

  listener.signal(SIGTERM);
  EXPECT_EQ(listener.wait().status, 0);
  EXPECT_TRUE(exits_with(1, {"cannot connect", address}, run_command(columns("bench", connect))));
}

TEST(Bench, ItsPlainStreamsNeedTheTokenAndStayInBounds) {
  using tools::bench::PlainSocket;
  Command listener({"bench", "--listen", "127.0.0.1:0"});
  const std::string token = net::resolve_token("");
  const tools::bench::RemoteCluster cluster(listener.ready_address(), token,
                                            {.model = tools::uniform_model({64}, DType::UInt8, 1),
                                             .layout = layout::MeshLayout::parse("1:R"),
                                             .serves_plain_streams = true},
                                            {});
  const std::string address = cluster.facts().volumes.at(0).plain_address;
  const Deadline deadline(kDefaultTimeout);
  EXPECT_THROW(PlainSocket::dial(address, "other", deadline), Error);

  std::vector<Part> parts = tools::shard_model(tools::uniform_model({64}, DType::UInt8, 1),
                                               layout::MeshLayout::parse("1:R"), 0);
  tools::allocate_parts(parts);
  const std::span bytes(static_cast<std::byte*>(parts[0].tensor.data), 64);
  PlainSocket socket = PlainSocket::dial(address, token, deadline);
  EXPECT_THROW(tools::verify_pattern(parts), Error);
  tools::bench::read_range(socket, 0, bytes);
  EXPECT_NO_THROW(tools::verify_pattern(parts));
  EXPECT_THROW(tools::bench::read_range(socket, 1, bytes), Error);
}

TEST(Bench, RefusesWhatCannotRun) {
  EXPECT_TRUE(
      exits_with(1, {"GPU"}, run_command(columns("bench", {"--memory", "cuda", "--gpu", "999"}))));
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
  const Sysfs no_devices;
  const std::vector<Fields> lines = run_command({"doctor", "--json"}).records();
  ASSERT_EQ(lines.size(), 4);
  std::map<std::string, std::string> works;
  for (std::size_t i = 0; i < 3; ++i) works[lines[i].at("transport")] = lines[i].at("works");
  EXPECT_THAT(works, ElementsAre(Pair("local", "true"), Pair("tcp", "true"), Key("verbs")));
  EXPECT_TRUE(lines[3].contains("memlock_bytes"));
}

/// By "transport memory method".
std::map<std::string, std::string> self_test_results(const CommandResult& result) {
  std::map<std::string, std::string> results;
  for (const Fields& line : result.records()) {
    if (line.at("type") != "self_test") continue;
    results[line.at("transport") + ' ' + line.at("memory") + ' ' + line.at("method")] =
        line.at("result");
  }
  return results;
}

TEST(Doctor, TestsEachMemoryAndMethod) {
  const CommandResult result =
      run_command({"doctor", "--self-test", "--transport", "local,tcp", "--json"});
  EXPECT_THAT(result.records().front().at("system"), HasSubstr("Linux"));
  auto results = self_test_results(result);
  for (const std::string way : {"local volume ", "tcp volume ", "tcp caller "}) {
    for (const char* method : {"auto", "direct", "span", "pack"}) {
      EXPECT_EQ(results[way + method], "passed") << way << method;
    }
  }
  EXPECT_EQ(results["local caller pack"], "passed");
}

TEST(Doctor, TestsEachGpu) {
#ifdef SHARDWIRE_CUDA_DOUBLE
  auto results = self_test_results(
      run_on_gpu_double({"doctor", "--self-test", "--transport", "local", "--json"}));
  EXPECT_EQ(results["local cuda:0 to cuda:0 direct"], "passed");
  EXPECT_EQ(results["local cuda:1 to cuda:0 auto"], "passed");
  EXPECT_EQ(results["local cuda:0 to cuda:0 span"], "passed");
#else
  GTEST_SKIP() << "this build has no GPU support";
#endif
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
