#include <csignal>
#include <deque>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "shardwire/client.hpp"
#include "tests/registry/site.hpp"
#include "tests/support/tensors.hpp"
#include "tests/tools/command_assertions.hpp"
#include "tests/tools/files.hpp"

namespace shardwire::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class Listings : public OnEitherBackend {
 public:
  [[nodiscard]] CommandResult ls(const Arguments& more = {}) const {
    return run_command(Arguments{"ls", "--registry", address()} + more);
  }
  [[nodiscard]] std::vector<Fields> listed(const std::string& type) const {
    std::vector<Fields> records = ls({"--json", "--show", "all"}).records();
    std::erase_if(records, [&](const Fields& record) { return record.at("type") != type; });
    return records;
  }
};

INSTANTIATE_TEST_SUITE_P(, Listings, both_backends(), backend_name);

TEST_P(Listings, FollowAModelFromItsFirstRankToItsReaders) {
  const ScratchFolder folder;
  const FileTensors model = {{"w", random_tensor("I32", 4, {6, 4})}};
  write_file(folder / "model.safetensors", encode_safetensors(model));
  std::deque<Command> servers;
  const auto serve = [&](const std::string& rank) {
    return servers
        .emplace_back(Arguments{"serve", folder.path(), "--name", "m", "--registry", address(),
                                "--layout", "3:S(0)", "--rank", rank, "--run", "job"})
        .ready_address();
  };
  const std::string middle = serve("1");
  const std::string table = ls().out;
  EXPECT_THAT(table, ContainsRegex("m +job +incomplete +1 \\(incomplete\\) +1/3 +1 +96 B\n"));
  EXPECT_THAT(table, HasSubstr("version 1 of m, run job, is incomplete\n  absent: ranks 0, 2\n"
                               "  no shard holds [0:2, 0:4], [4:6, 0:4] of m/w [6, 4]\n"));
  EXPECT_THAT(table,
              ContainsRegex(fmt::format("{} .* pid {} +m rank 1 ", middle, servers[0].pid())));
  EXPECT_EQ(listed("version").at(0).at("missing_ranks"), "[0,2]");
  EXPECT_EQ(listed("gap").at(0).at("regions"),
            R"([{"offsets":[0,0],"shape":[2,4]},{"offsets":[4,0],"shape":[2,4]}])");
  EXPECT_EQ(ls({"--json"}).record().at("key"), "m/w");

  serve("0");
  serve("2");
  const std::string copy = folder / "copy.safetensors";
  EXPECT_EQ(run_command({"get", "m", "--registry", address(), "-o", copy}).status, 0);
  EXPECT_TRUE(read_safetensors(copy) == model);
  EXPECT_EQ(listed("run").at(0).at("state"), "current");
  EXPECT_EQ(ls({"--show", "missing,readers"}).out, "nothing is missing\n\nno readers\n");

  Client client(address());
  Subscription reader = client.subscribe("m", {poisoned_part("w", {6, 4})}, {.reshare = true});
  ASSERT_THAT(client.survey().readers, SizeIs(1));
  EXPECT_EQ(listed("reader").at(0).at("version"), "null");
  reader.pull();
  EXPECT_EQ(listed("reader").at(0).at("offers"), "1");
  EXPECT_THAT(ls().out, ContainsRegex(" m +reshares at [^ ]+ +job +1\n"));

  servers[0].signal(SIGTERM);
  EXPECT_EQ(servers[0].wait().status, 0);
  EXPECT_THAT(listed("volume"), SizeIs(2));
  EXPECT_EQ(listed("run").at(0).at("state"), "diminished");
}

TEST(LargeListings, FitAScreenOrTwoUnlessAllIsAskedFor) {
  constexpr std::int64_t kRanks = 200;
  constexpr int kKeys = 30;
  const Registry registry;
  Volume volume(registry.address());
  Client client(registry.address());
  std::vector<Share> shares;
  std::vector<Subscription> readers;
  for (std::int64_t rank = 0; rank < kRanks; ++rank) {
    std::vector<Part> parts;
    parts.reserve(kKeys);
    for (int key = 0; key < kKeys; ++key) {
      parts.push_back(source_part(fmt::format("w{}", key), {kRanks}, Slice{{rank}, {1}}));
    }
    shares.push_back(volume.share("m", parts, {.rank = rank, .world_size = kRanks, .copy = true}));
    shares.back().publish(1);
    readers.push_back(client.subscribe("m", {poisoned_part("w0", {kRanks}, Slice{{rank}, {1}})}));
  }
  readers[0].pull();
  for (std::int64_t rank = 0; rank < kRanks; ++rank) {
    if (rank % 10 > 1) shares[rank].publish(2);
  }

  const Arguments ls = {"ls", "--registry", registry.address()};
  const std::string brief = run_command(ls).out;
  EXPECT_LT(std::ranges::count(brief, '\n'), 40) << brief;
  EXPECT_THAT(brief, HasSubstr("not yet published by ranks 0-1, 10-11, "));
  EXPECT_THAT(brief, HasSubstr("... and 26 more (--show missing)"));
  EXPECT_THAT(brief, ContainsRegex(" and 198 more +m +subscribed +- +-\n"));
  EXPECT_THAT(brief, HasSubstr("... and 20 more (--show keys)"));
  const std::string full = run_command(ls + Arguments{"--show", "all"}).out;
  EXPECT_THAT(full, ::testing::Not(HasSubstr(" more")));
  EXPECT_THAT(full, HasSubstr(", 190-191\n"));
  EXPECT_THAT(full, HasSubstr(", [190:192] of m/w9 [200]\n"));
  EXPECT_THAT(run_command(ls + Arguments{"--json", "--show", "missing,readers"}).records(),
              SizeIs(kKeys + kRanks));
  const Share silent = volume.share("new", {source_part("w", {1})}, {.world_size = 4, .run = "r"});
  EXPECT_EQ(run_command(ls + Arguments{"new", "--show", "missing"}).out,
            "no rank of new, run r, has published\n  absent: ranks 1-3\n");
  EXPECT_TRUE(exits_with(2, {"--show", "readers"}, run_command(ls + Arguments{"--show", "ranks"})));
}

TEST(OddKeys, AreListedAsPlainText) {
  struct Spelling {
    std::string key;
    std::string in_table;
    std::string from_json;
  };
  const std::vector<Spelling> spellings = {{"=a,\"{0}\"", "=a,\"{0}\"", "=a,\"{0}\""},
                                           {"b\n\x1b[2J", R"(b\x0a\x1b[2J)", "b\n\x1b[2J"},
                                           {"c\xc2\x9b", R"(c\xc2\x9b)", "c\xc2\x9b"},
                                           {"d\xff", R"(d\xff)", R"(d\xff)"}};
  const Registry registry;
  Volume volume(registry.address());
  for (const Spelling& each : spellings) volume.put_bytes(each.key, std::as_bytes(std::span("x")));

  const Arguments ls = {"ls", "--registry", registry.address(), "--show", "keys"};
  const std::string table = run_command(ls).out;
  const std::vector<Fields> records = run_command(ls + Arguments{"--json"}).records();
  ASSERT_THAT(records, SizeIs(spellings.size()));
  for (std::size_t i = 0; i < spellings.size(); ++i) {
    EXPECT_THAT(table, HasSubstr('\n' + spellings[i].in_table + ' '));
    EXPECT_EQ(records[i].at("key"), spellings[i].from_json);
  }
}

TEST(MetricsFiles, AreKeptFreshAndGoWithTheirCommand) {
  const ScratchFolder input;
  const ScratchFolder folder;
  write_file(input / "model.safetensors", encode_safetensors(awkward_model()));
  const auto into = [&](const std::string& name) {
    return Arguments{"--metrics", folder / name, "--metrics-period", "0.05"};
  };
  const auto await_line = [&](const std::string& name, const std::string& line) {
    wait_until(line,
               [&] { return ::testing::Matches(ContainsRegex(line))(read_file(folder / name)); });
  };
  Command registry(Arguments{"registry"} + into("registry.prom"));
  const std::string address = registry.ready_address();
  EXPECT_THAT(read_file(folder / "registry.prom"), HasSubstr("# TYPE shardwire_sessions gauge\n"));
  const Arguments serve = {"serve",      input.path(), "--name",   "a\"b",
                           "--registry", address,      "--layout", "1:R"};
  Command volume(serve + into("volume.prom"));
  volume.ready_address();
  await_line("registry.prom", "\nshardwire_sessions[^ ]+ 1\n");
  await_line("volume.prom",
             R"(shardwire_publications.id="[0-9a-f]+",model="a\\"b",rank="0",role="volume". 1)");

  EXPECT_TRUE(exits_with(1, {"absent/x"}, run_command(serve + into("absent/x"))));
  EXPECT_TRUE(exits_with(1, {"plain file"}, run_command(Arguments{"registry"} + into("."))));
  EXPECT_TRUE(exits_with(2, {"--metrics"}, run_command({"registry", "--metrics-period", "1"})));
  for (Command* command : {&volume, &registry}) {
    command->signal(SIGTERM);
    const CommandResult result = command->wait();
    EXPECT_EQ(result.status, 0);
    EXPECT_EQ(result.err, "");
  }
  EXPECT_THAT(folder.names(), IsEmpty());
}

}  // namespace
}  // namespace shardwire::test
