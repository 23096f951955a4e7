#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <fstream>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "core/limits.hpp"
#include "shardwire/volume.hpp"
#include "tests/tools/command_assertions.hpp"
#include "tests/tools/files.hpp"

namespace shardwire::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class ServeAndGet : public ::testing::Test {
 public:
  ServeAndGet() { write_file(checkpoint, encode_safetensors(model)); }

  Command& serve(const std::string& layout, int rank, const Arguments& more = {}) {
    Command& volume = volumes.emplace_back(Arguments{"serve", input.path(), "--name", "org/model",
                                                     "--registry", address, "--layout", layout,
                                                     "--rank", std::to_string(rank)} +
                                           more);
    volume.ready_address();
    return volume;
  }

  [[nodiscard]] Arguments get(const std::string& name, const Arguments& more = {}) const {
    return Arguments{"get", name, "--registry", address, "-o", result, "--json"} + more;
  }

  FileTensors model = awkward_model();
  ScratchFolder input;
  ScratchFolder output;
  std::string checkpoint = input / "model.safetensors";
  std::string result = output / "out.safetensors";
  Command registry{{"registry", "--listen", "127.0.0.1:0"}};
  std::string address = registry.ready_address();
  std::deque<Command> volumes;
};

TEST_F(ServeAndGet, ReshardsRowsIntoColumns) {
  serve("2:S(0)", 0, {"--version", "7", "--run", "r"});
  serve("2:S(0)", 1, {"--version", "7", "--run", "r", "--json"});
  for (const std::string transport : {"local", "tcp"}) {
    for (int rank = 0; rank < 4; ++rank) {
      const Fields report =
          run_command(get("org/model", {"--layout", "4:S(1)", "--rank", std::to_string(rank),
                                        "--transport", transport, "--method", "direct"}))
              .record();
      EXPECT_TRUE(read_safetensors(result) == shard_of(model, 1, 4, rank)) << rank;
      EXPECT_EQ(report.at("transport"), transport);
      EXPECT_EQ(report.at("method"), "direct");
      EXPECT_EQ(report.at("wire_bytes"), report.at("useful_bytes"));
      EXPECT_EQ(report.at("version"), "7");
      EXPECT_EQ(report.at("failovers"), "0");
    }
  }
  EXPECT_THAT(output.names(), ElementsAre("out.safetensors"));
}

TEST_F(ServeAndGet, ReadsAModelAKeyOrASlice) {
  for (int rank = 0; rank < 4; ++rank) serve("2x2:R,S(1)", rank);
  const CommandResult whole =
      run_command({"get", "org/model/", "--registry", address, "-o", result});
  EXPECT_THAT(whole.out, HasSubstr("6 tensors"));
  EXPECT_THAT(whole.err, IsEmpty());
  EXPECT_TRUE(read_safetensors(result) == model);

  EXPECT_EQ(run_command(get("org/model/d.step")).record().at("useful_bytes"), "8");
  EXPECT_TRUE(read_safetensors(result) == (FileTensors{{"d.step", model["d.step"]}}));

  EXPECT_EQ(run_command(get("org/model/b.weight", {"--slice", "-1, 20:-20", "--verify"})).status,
            0);
  FileTensor row = narrow(narrow(model["b.weight"], 0, 36, 37), 1, 20, 30);
  row.shape = {10};
  EXPECT_TRUE(read_safetensors(result) == (FileTensors{{"b.weight", row}}));

  EXPECT_EQ(run_command(get("org/model/e.empty")).record().at("wire_bytes"), "0");
  EXPECT_TRUE(read_safetensors(result) == (FileTensors{{"e.empty", model["e.empty"]}}));
}

TEST_F(ServeAndGet, OneProcessNeedsNoLayout) {
  const Arguments alone = {"serve", input.path(), "--name", "m", "--registry", address};
  EXPECT_TRUE(exits_with(2, {"--rank", "1:R"}, run_command(alone + Arguments{"--rank", "1"})));
  volumes.emplace_back(alone).ready_address();
  EXPECT_EQ(run_command(get("m")).record().at("tensors"), "6");
  EXPECT_TRUE(read_safetensors(result) == model);
}

TEST_F(ServeAndGet, ANameThatIsServedIsTakenOverOnlyIfAsked) {
  serve("1:R", 0, {"--version", "7"});
  EXPECT_TRUE(exits_with(
      1, {"holds that name", "--replace"},
      run_command({"serve", input.path(), "--name", "org/model", "--registry", address})));
  serve("1:R", 0, {"--version", "3", "--replace"});
  EXPECT_EQ(run_command(get("org/model")).record().at("version"), "3");
}

/// Of 5 rows of 24 values.
FileTensors packed_model() {
  FileTensors model = {{"f4", random_tensor("F4", 1, {5, 12})},
                       {"f6", random_tensor("F6_E2M3", 1, {5, 18})},
                       {"f6b", random_tensor("F6_E3M2", 1, {5, 18})},
                       {"half", random_tensor("F16", 2, {5, 24})}};
  for (auto& [name, tensor] : model) tensor.shape = {5, 24};
  return model;
}

/// Values [start, stop) of each row.
FileTensors packed_columns(FileTensors tensors, std::int64_t start, std::int64_t stop) {
  for (auto& [name, tensor] : tensors) {
    const std::int64_t row_bytes = std::ssize(tensor.bytes) / 5;
    tensor.shape = {5, row_bytes};
    tensor = narrow(tensor, 1, start * row_bytes / 24, stop * row_bytes / 24);
    tensor.shape = {5, stop - start};
  }
  return tensors;
}

TEST_F(ServeAndGet, LayoutsAndSlicesCountPackedValues) {
  model = packed_model();
  write_file(checkpoint, encode_safetensors(model));
  for (int rank = 0; rank < 4; ++rank) serve("2x2:S(0),S(1)", rank);
  for (int rank = 0; rank < 3; ++rank) {
    const Arguments third = {"--layout", "3:S(1)", "--rank", std::to_string(rank), "--verify"};
    EXPECT_EQ(run_command(get("org/model", third)).record().at("useful_bytes"), "160");
    EXPECT_TRUE(read_safetensors(result) == packed_columns(model, 8 * rank, 8 * (rank + 1)));
  }
  EXPECT_EQ(run_command(get("org/model", {"--slice", "..., 4:-8"})).status, 0);
  EXPECT_TRUE(read_safetensors(result) == packed_columns(model, 4, 16));
  EXPECT_THAT(read_file(result), HasSubstr(R"("F16","shape":[5,12],"data_offsets":[0,120])"));
  EXPECT_EQ(run_command(get("org/model/f6", {"--slice", "-1"})).status, 0);
  EXPECT_TRUE(read_safetensors(result).at("f6") ==
              (FileTensor{"F6_E2M3", {24}, model["f6"].bytes.substr(4 * 18)}));
}

TEST_F(ServeAndGet, ACutThroughAPackedByteIsRefused) {
  write_file(checkpoint, encode_safetensors(packed_model()));
  for (const char* rank : {"0", "3"}) {
    EXPECT_TRUE(exits_with(1, {"'f6'", "4:S(1)", "packed byte", "multiple of 4"},
                           run_command({"serve", checkpoint, "--name", "m", "--registry", address,
                                        "--layout", "4:S(1)", "--rank", rank})));
  }
  serve("1:R", 0);
  for (const Arguments& cut :
       {Arguments{"--slice", ":, 1:3"}, Arguments{"--slice", ":, :3"}, Arguments{"--slice", ":, 2"},
        Arguments{"--layout", "8:S(1)"}, Arguments{"--layout", "4:SS(1,2)"}}) {
    EXPECT_TRUE(exits_with(1, {"org/model/f4", "packed byte", "multiple"},
                           run_command(get("org/model/f4", cut))))
        << cut.back();
  }
  EXPECT_THAT(output.names(), IsEmpty());
}

TEST_F(ServeAndGet, WhatOutgrowsTheMachinesMemoryIsRefused) {
  constexpr std::int64_t kHuge = 8192 * kGiB;
  const std::string header = with_length(
      fmt::format(R"({{"w":{{"dtype":"U8","shape":[{0}],"data_offsets":[0,{0}]}}}})", kHuge));
  write_file(checkpoint, header);
  fs::resize_file(checkpoint, header.size() + kHuge);
  EXPECT_TRUE(exits_with(1, {"--layout", "this machine has"},
                         run_command({"serve", checkpoint, "--name", "m", "--registry", address})));

  char letter = 'x';
  Volume volume(address);
  volume.put("w", {.data = &letter, .shape = {kHuge}, .strides = {0}}, {.copy = false});
  EXPECT_TRUE(exits_with(1, {"--slice", "this machine has"}, run_command(get("w"))));
}

TEST_F(ServeAndGet, ReadsKeysThatWerePut) {
  std::string letters = "abcdef";
  Volume volume(address);
  volume.put("w", {.data = letters.data(),
                   .shape = {3, 2},
                   .strides = {1, 3},
                   .properties = {.memory_format = MemoryFormat::Preserve}});
  volume.put_bytes("w2", std::as_bytes(std::span(letters)));

  EXPECT_EQ(run_command(get("w")).record().at("tensors"), "1");
  EXPECT_TRUE(read_safetensors(result) == (FileTensors{{"w", {"U8", {3, 2}, "adbecf"}}}));
  EXPECT_EQ(run_command(get("w2")).record().at("useful_bytes"), "6");
  EXPECT_TRUE(read_safetensors(result) == (FileTensors{{"w2", {"U8", {6}, letters}}}));
}

TEST_F(ServeAndGet, ASmallSliceOfAHugeTensorMovesOnlyItself) {
  // 1 GiB of zeros that takes no disk, but for five rows across the border of the two shards.
  constexpr std::int64_t kSide = 16384;
  const std::string header =
      with_length(R"({"w":{"dtype":"F32","shape":[16384,16384],"data_offsets":[0,1073741824]}})");
  const FileTensor rows = random_tensor("F32", 4, {5, kSide});
  std::ofstream file(checkpoint, std::ios::binary);
  (file << header).seekp(std::ssize(header) + (8190 * kSide * 4)) << rows.bytes;
  file.close();
  fs::resize_file(checkpoint, header.size() + kGiB);
  serve("2:S(0)", 0);
  serve("2:S(0)", 1);

  const std::int64_t idle_memory = run_command({"ls", "--registry", address}).peak_memory;
  for (const std::string transport : {"local", "tcp"}) {
    const CommandResult got =
        run_command(get("org/model/w", {"--slice", "8190:8195,20:30", "--transport", transport,
                                        "--method", "direct"}));
    EXPECT_EQ(got.record().at("useful_bytes"), "200");
    EXPECT_EQ(got.record().at("wire_bytes"), "200");
    EXPECT_LT(got.peak_memory, idle_memory + (32 * kMiB));
    EXPECT_TRUE(read_safetensors(result).at("w") == narrow(rows, 1, 20, 30));
  }
  volumes[0].signal(SIGTERM);
  EXPECT_LT(volumes[0].wait().peak_memory, idle_memory + (kGiB * 3 / 4));
}

TEST_F(ServeAndGet, AModelIsReadableOnceEveryRankIsUp) {
  EXPECT_EQ(run_command({"ls", "--registry", address}).out, "no keys\n");
  EXPECT_TRUE(exits_with(1, {"no model or key 'org/model'"}, run_command(get("org/model"))));
  EXPECT_TRUE(exits_with(1, {"timed out", "org/model"},
                         run_command(get("org/model", {"--timeout", "0.5"}))));
  Command waiting(get("org/model", {"--timeout", "150"}));

  serve("2:S(0)", 0);
  const Arguments list = {"ls", "org/model/b", "--registry", address};
  EXPECT_THAT(run_command(list).out, HasSubstr("incomplete"));
  EXPECT_EQ(run_command(list + Arguments{"--json"}).record().at("readable"), "false");
  const CommandResult early = run_command(get("org/model"));
  EXPECT_TRUE(exits_with(1, {"'org/model/", "cannot be read yet"}, early));
  EXPECT_EQ(early.err.find("cannot be read"), early.err.rfind("cannot be read")) << early.err;

  const std::string last_volume = serve("2:S(0)", 1).ready_address();
  EXPECT_EQ(waiting.wait().record().at("tensors"), "6");
  EXPECT_TRUE(read_safetensors(result) == model);
  const Fields listed = run_command(list + Arguments{"--json"}).record();
  EXPECT_EQ(listed.at("key"), "org/model/b.weight");
  EXPECT_EQ(listed.at("dtype"), "bfloat16");
  EXPECT_EQ(listed.at("shape"), "[37,50]");
  EXPECT_EQ(listed.at("readable"), "true");
  EXPECT_THAT(listed.at("shards"), HasSubstr(last_volume));
  EXPECT_THAT(listed.at("shards"), HasSubstr(R"("local_shape":[18,50])"));
}

TEST_F(ServeAndGet, AFailedGetLeavesTheOldFileAndNoOther) {
  serve("1:R", 0, {"--transport", "tcp"});
  write_file(result, "old");
  const std::string key = "org/model/b.weight";
  EXPECT_TRUE(exits_with(1, {key, "out of range"}, run_command(get(key, {"--slice", ":38"}))));
  EXPECT_TRUE(exits_with(1, {key, "3 dims"}, run_command(get(key, {"--slice", ":,:,:"}))));
  EXPECT_TRUE(
      exits_with(2, {"64-bit"}, run_command(get(key, {"--slice", ":99999999999999999999"}))));
  EXPECT_TRUE(exits_with(1, {"'org/mod'"}, run_command(get("org/mod"))));
  EXPECT_TRUE(exits_with(1, {"local"}, run_command(get(key, {"--transport", "local"}))));

  Command out_of_space(get(key, {"--transport", "tcp"}), [] {
    const rlimit limit{.rlim_cur = 1000, .rlim_max = 1000};
    ::setrlimit(RLIMIT_FSIZE, &limit);
  });
  EXPECT_TRUE(exits_with(1, {"too large"}, out_of_space.wait()));
  EXPECT_EQ(read_file(result), "old");
  EXPECT_THAT(output.names(), ElementsAre("out.safetensors"));

  result = output / "absent/out.safetensors";
  EXPECT_TRUE(exits_with(1, {"cannot write", result}, run_command(get(key))));
}

TEST_F(ServeAndGet, AnInterruptedGetLeavesNoFile) {
  serve("1:R", 0).signal(SIGSTOP);
  for (const int signal : {SIGINT, SIGTERM}) {
    Command stuck(get("org/model"));
    wait_until("the output to be opened", [&] {
      return std::ranges::any_of(
          fs::directory_iterator(fmt::format("/proc/{}/fd", stuck.pid())), [&](const auto& link) {
            std::error_code closed;
            return fs::read_symlink(link, closed).parent_path() == output.path();
          });
    });
    stuck.signal(signal);
    EXPECT_TRUE(exits_with(1, {"interrupted"}, stuck.wait()));
    EXPECT_THAT(output.names(), IsEmpty());
  }
}

TEST_F(ServeAndGet, WritesThroughALinkAndIntoAPipe) {
  serve("1:R", 0);
  write_file(output / "target", "old");
  fs::permissions(output / "target", fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("target", result);
  EXPECT_EQ(run_command(get("org/model")).status, 0);
  EXPECT_TRUE(read_safetensors(output / "target") == model);
  EXPECT_EQ(fs::status(result).permissions(), fs::perms::owner_read | fs::perms::owner_write);

  result = output / "pipe";
  ASSERT_EQ(::mkfifo(result.c_str(), 0600), 0);
  Command writer(get("org/model"));
  EXPECT_TRUE(read_safetensors(result) == model);
  EXPECT_EQ(writer.wait().status, 0);
}

TEST_F(ServeAndGet, ShowsProgressOnATerminal) {
  serve("1:R", 0);
  const FileDescriptor screen(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  if (!screen || ::unlockpt(screen.get()) != 0) GTEST_SKIP() << "there are no pseudo-terminals";
  const FileDescriptor terminal(::open(::ptsname(screen.get()), O_WRONLY | O_NOCTTY | O_CLOEXEC));
  ::setenv("TERM", "xterm", 1);
  ASSERT_EQ(Command(get("org/model"), [&] { ::dup2(terminal.get(), STDERR_FILENO); }).wait().status,
            0);

  ASSERT_EQ(::write(terminal.get(), "$", 1), 1);
  std::string shown;
  for (char letter = 0; ::read(screen.get(), &letter, 1) == 1 && letter != '$';) shown += letter;
  EXPECT_THAT(shown, ::testing::ContainsRegex("reading .* of .* KiB"));
  EXPECT_THAT(shown, ::testing::EndsWith("\r\x1b[K"));
}

TEST_F(ServeAndGet, ATruncatedCheckpointIsNotServed) {
  fs::resize_file(checkpoint, fs::file_size(checkpoint) - 1);
  EXPECT_TRUE(exits_with(1, {checkpoint, "truncated"},
                         run_command({"serve", checkpoint, "--name", "m", "--registry", address,
                                      "--layout", "2:S(0)"})));
  EXPECT_THAT(run_command({"ls", "--registry", address, "--json"}).records(), IsEmpty());
}

TEST_F(ServeAndGet, ServersStopCleanlyAndLaterCommandsSayThatTheyAreGone) {
  Command& volume = serve("1:R", 0);
  volume.signal(SIGINT);
  EXPECT_EQ(volume.wait().status, 0);
  wait_until("the keys to go",
             [&] { return run_command({"ls", "--registry", address}).out == "no keys\n"; });
  registry.signal(SIGTERM);
  EXPECT_EQ(registry.wait().status, 0);

  const Arguments serve_again = {"serve",      checkpoint, "--name",   "m",
                                 "--registry", address,    "--layout", "1:R"};
  for (const Arguments& arguments :
       {get("m"), Arguments{"ls", "--registry", address}, serve_again}) {
    EXPECT_TRUE(exits_with(1, {"registry", address}, run_command(arguments)));
  }
  EXPECT_THAT(output.names(), IsEmpty());

  Command early_volume(serve_again + Arguments{"--timeout", "150"});
  Command early_reader(get("m", {"--timeout", "150"}));
  const Command restarted({"registry", "--listen", address, "--json"});
  EXPECT_EQ(early_reader.wait().record().at("tensors"), "6");
}

}  // namespace
}  // namespace shardwire::test
