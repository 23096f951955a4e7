#include "tools/checkpoint/checkpoint.hpp"

#include <sys/stat.h>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "core/tensor/dtype.hpp"
#include "tests/support/errors.hpp"
#include "tests/tools/files.hpp"
#include "tools/checkpoint/safetensors.hpp"

namespace shardwire::test {
namespace {

namespace fs = std::filesystem;
using Contents = std::map<std::string, std::string>;

Contents bytes_of(const FileTensors& tensors) {
  Contents contents;
  for (const auto& [name, tensor] : tensors) contents[name] = tensor.bytes;
  return contents;
}

Contents load(const tools::Checkpoint& checkpoint, const std::string& mesh = "1:R",
              std::int64_t rank = 0) {
  auto parts = tools::shard_model(checkpoint.model(), layout::MeshLayout::parse(mesh), rank);
  tools::allocate_parts(parts);
  Contents contents;
  for (const Part& part : parts) {
    checkpoint.load(part);
    contents[part.key].assign(static_cast<const char*>(part.tensor.data), part.tensor.num_bytes());
  }
  return contents;
}

::testing::AssertionResult refused(const std::string& path, std::string_view words,
                                   ErrorCode code = ErrorCode::InvalidArgument) {
  return fails_with(code, {words}, [&] { tools::Checkpoint{path}; });
}

TEST(Checkpoint, LoadsEachRanksShard) {
  FileTensors model = awkward_model();
  model["long.rows"] = random_tensor("F32", 4, {3, 9000});
  model["many.rows"] = random_tensor("F32", 4, {20'000, 60});
  const ScratchFolder folder;
  write_file(folder / "any name", encode_safetensors(model));
  const tools::Checkpoint checkpoint(folder / "any name");
  for (std::size_t dim = 0; dim < 3; ++dim) {
    for (std::int64_t rank = 0; rank < 4; ++rank) {
      EXPECT_TRUE(load(checkpoint, fmt::format("4:S({})", dim), rank) ==
                  bytes_of(shard_of(model, dim, 4, rank)))
          << "dim " << dim << ", rank " << rank;
    }
  }
}

TEST(Checkpoint, LoadsAShardOfSeveralRuns) {
  const ScratchFolder folder;
  write_file(folder / "model.safetensors", encode_safetensors({{"w", {"U8", {8}, "abcdefgh"}}}));
  EXPECT_EQ(load(tools::Checkpoint(folder.path()), "2:SS(0,2)", 1).at("w"), "cdgh");
}

TEST(Checkpoint, FollowsAnIndexThroughTheLinksOfAHuggingFaceCache) {
  const FileTensor first = random_tensor("F32", 4, {4, 3});
  const FileTensor second = random_tensor("BF16", 2, {7});
  const ScratchFolder folder;
  const auto add = [&](const std::string& name, const std::string& blob, const std::string& text) {
    write_file(folder / ("blobs/" + blob), text);
    fs::create_directories(folder / "snapshot");
    fs::create_symlink("../blobs/" + blob, folder / ("snapshot/" + name));
  };
  add("one.safetensors", "1", encode_safetensors({{"a", first}, {"unlisted", first}}));
  add("two.safetensors", "2", encode_safetensors({{"b", second}}));
  add("model.safetensors.index.json", "3",
      "\xef\xbb\xbf{\r\n\t\"weight_map\" : {\"b\": \"./two.safetensors\",\r\n"
      "\"\\u0061\": \"one.safetensors\"}, \"metadata\": {\"total_size\": 6.2e1}}\r\n");

  const Contents expected = {{"a", first.bytes}, {"b", second.bytes}, {"unlisted", first.bytes}};
  EXPECT_EQ(load(tools::Checkpoint(folder / "snapshot")), expected);
  EXPECT_EQ(load(tools::Checkpoint(folder / "snapshot/model.safetensors.index.json")), expected);
  fs::remove(folder / "blobs/2");
  EXPECT_TRUE(refused(folder / "snapshot", "two.safetensors is a symbolic link"));
}

TEST(Checkpoint, RefusesALyingIndex) {
  const ScratchFolder folder;
  write_file(folder / "one.safetensors", encode_safetensors(awkward_model()));
  const Contents cases = {
      {R"({"weight_map": {"z": "one.safetensors"}})", "'z' in one.safetensors, which does not"},
      {R"({"weight_map": {"z": "x/../../one.safetensors"}})", "outside its folder"},
      {R"({"weight_map": {"z": 1}})", "no file name for 'z'"},
      {R"({"weight_map": {"z": "one.safetensors\u0000x"}})", "holds a NUL for 'z'"},
      {R"({"weight_map": {}})", "has no tensors"},
      {R"({"weight_map": []})", "weight_map"},
      {"{\n\"weight_map\": {,}}", "line 2, at byte 17, ',}}'"},
      {"", "at its end"},
      {std::string("\xff\xfe{\0}\0", 6), "UTF-16"}};
  for (const auto& [index, words] : cases) {
    write_file(folder / "model.safetensors.index.json", index);
    EXPECT_TRUE(refused(folder.path(), words)) << index;
  }
}

TEST(Checkpoint, DoesNotGuessWhichFileIsTheModel) {
  const ScratchFolder folder;
  EXPECT_TRUE(refused(folder.path(), "no safetensors file"));
  EXPECT_TRUE(refused(folder / "absent", "No such file", ErrorCode::System));
  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(refused(folder / "pipe", "not a regular file"));
  write_file(folder / "unet/model.safetensors", encode_safetensors(awkward_model()));
  EXPECT_TRUE(refused(folder.path(), "name a folder in it, of unet"));
  write_file(folder / "pytorch_model.bin", "PK");
  EXPECT_TRUE(refused(folder.path(), "convert pytorch_model.bin"));
  for (const char* name : {"a.safetensors", "b.safetensors"}) {
    write_file(folder / name, encode_safetensors(awkward_model()));
  }
  EXPECT_TRUE(refused(folder.path(), "convert pytorch_model.bin"));
  fs::remove(folder / "pytorch_model.bin");
  EXPECT_TRUE(refused(folder.path(), "no model.safetensors.index.json"));
  write_file(folder / "a.safetensors.index.json", R"({"weight_map": {"d.step": "b.safetensors"}})");
  EXPECT_TRUE(refused(folder.path(), "a.safetensors.index.json, a.safetensors but"));
  fs::remove(folder / "a.safetensors");
  EXPECT_EQ(tools::Checkpoint(folder.path()).model().size(), 6);
}

TEST(Checkpoint, TakesTheWeightsThatTheConfigNames) {
  const ScratchFolder folder;
  write_file(folder / "model.safetensors", encode_safetensors({{"w", {"U8", {1}, "m"}}}));
  write_file(folder / "in/named.safetensors", encode_safetensors({{"w", {"U8", {1}, "n"}}}));
  const Contents chosen = {
      {"\xef\xbb\xbf{\"transformers_weights\": \"in/named.safetensors\"}\r\n", "n"},
      {R"({"transformers_weights": null})", "m"},
      {R"({"text_config": {"transformers_weights": "in/named.safetensors"}})", "m"},
      {R"({"time_step_limit": [0.0, Infinity]})", "m"}};
  for (const auto& [config, bytes] : chosen) {
    write_file(folder / "config.json", config);
    EXPECT_EQ(load(tools::Checkpoint(folder.path())).at("w"), bytes) << config;
  }

  std::string wide;
  for (const char letter : chosen.rbegin()->first.substr(3)) wide += {letter, '\0'};
  const Contents refusals = {
      {R"({"transformers_weights": "../model.safetensors"})", "outside its folder"},
      {R"({"transformers_weights": 1})", "config.json: its \"transformers_weights\" is not"},
      {R"({"transformers_weights": "in/named.safetensors")", "not valid JSON"},
      {wide, "UTF-16"}};
  for (const auto& [config, words] : refusals) {
    write_file(folder / "config.json", config);
    EXPECT_TRUE(refused(folder.path(), words)) << config;
  }
}

TEST(Checkpoint, TakesNumberedFilesWithNoIndexOnlyAsAWholeSet) {
  const ScratchFolder folder;
  const auto write = [&](const std::string& numbers, const std::string& key) {
    write_file(folder / fmt::format("m-{}.safetensors", numbers),
               encode_safetensors({{key, {"U8", {1}, key}}}));
  };
  write("00002-of-00002", "b");
  EXPECT_TRUE(refused(folder.path(), "no m-00001-of-00002.safetensors"));
  write("00001-of-00002", "b");
  EXPECT_TRUE(refused(folder.path(), "'b' is in"));
  write("00001-of-00002", "a");
  EXPECT_EQ(load(tools::Checkpoint(folder.path())), (Contents{{"a", "a"}, {"b", "b"}}));
  write("00003-of-00003", "c");
  EXPECT_TRUE(refused(folder.path(), "no model.safetensors.index.json"));
}

TEST(Checkpoint, TakesALoneFileWhoseNameOnlyResemblesPartOfASet) {
  for (const char* name : {"best-of-3.safetensors", "m-1-of-1.safetensors"}) {
    const ScratchFolder folder;
    write_file(folder / name, encode_safetensors({{"a", {"U8", {1}, "a"}}}));
    EXPECT_EQ(load(tools::Checkpoint(folder.path())), (Contents{{"a", "a"}})) << name;
  }
}

TEST(Checkpoint, FindsTheSnapshotInAModelsCacheFolder) {
  const ScratchFolder folder;
  const auto download = [&](const std::string& revision) {
    write_file(folder / ("blobs/" + revision), encode_safetensors({{"w", {"U8", {1}, revision}}}));
    const fs::path snapshot = folder / ("snapshots/" + revision);
    fs::create_directories(snapshot);
    fs::create_symlink("../../blobs/" + revision, snapshot / "model.safetensors");
  };
  download("1");
  EXPECT_EQ(load(tools::Checkpoint(folder.path())).at("w"), "1");
  write_file(folder / "refs/main", "2\n");
  EXPECT_TRUE(refused(folder.path(), "1, and refs/main names none"));
  fs::remove(folder / "refs/main");
  download("2");
  EXPECT_TRUE(refused(folder.path(), "1, 2, and refs/main names none"));
  write_file(folder / "refs/main", "2\n");
  EXPECT_EQ(load(tools::Checkpoint(folder.path())).at("w"), "2");
}

TEST(Checkpoint, RefusesAFileCutAtAnyLength) {
  const ScratchFolder folder;
  const std::string whole = encode_safetensors({{"w", random_tensor("F32", 4, {2, 3})}});
  for (std::size_t size = 0; size < whole.size(); ++size) {
    write_file(folder / "cut", whole.substr(0, size));
    EXPECT_TRUE(refused(folder / "cut", "cut: the file is truncated")) << size;
  }

  write_file(folder / "cut", whole);
  const tools::Checkpoint checkpoint(folder / "cut");
  fs::resize_file(folder / "cut", whole.size() - 1);
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"truncated"}, [&] { load(checkpoint); }));
}

TEST(Checkpoint, RefusesALyingHeader) {
  const auto entry = [](const char* name, const char* shape, const char* offsets) {
    return fmt::format(R"("{}":{{"dtype":"F32","shape":{},"data_offsets":{}}})", name, shape,
                       offsets);
  };
  const Contents cases = {
      {entry("w", "[3]", "[0,8]"), "'w': float32 [3] takes 12 bytes"},
      {entry("w", "[2]", "[8,0]"), "data_offsets"},
      {entry("w", "[2]", "[0,8,8]"), "data_offsets"},
      {entry("w", "[2]", "[-8,0]"), "data_offsets"},
      {entry("w", "[-2]", "[0,8]"), "shape"},
      {entry("w", "[2.0]", "[0,8]"), "shape"},
      {entry("w", "[4294967296,4294967296]", "[0,8]"), "overflows"},
      {entry("w", "[4611686018427387906]", "[0,8]"), "overflows"},
      {entry("w", "[1]", "[4,8]"), "4 bytes before 'w'"},
      {entry("w", "[1]", "[0,4]"), "last 4 bytes"},
      {entry("v", "[2]", "[0,8]") + "," + entry("w", "[1]", "[4,8]"), "'v' and 'w' overlap"},
      {entry("w", "[1]", "[0,4]") + "," + entry("w", "[1]", "[4,8]"), "no tensor has"},
      {R"("w":{"shape":[2],"data_offsets":[0,8]})", "dtype"},
      {R"("w":5)", "'w'"},
      {R"("w")", "not valid JSON"}};
  const ScratchFolder folder;
  for (const auto& [members, words] : cases) {
    write_file(folder / "file", with_length("{" + members + "}") + "12345678");
    EXPECT_TRUE(refused(folder / "file", words)) << members;
  }
}

TEST(Checkpoint, NamesWhatItCannotRead) {
  const ScratchFolder folder;
  const Contents cases = {{"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
                          {"PK\3\4 and more", "torch.save"},
                          {"GGUF\3 and more", "GGUF"},
                          {with_length("{\"a\xff\": 1}"), R"(\xff)"},
                          {std::string(16, '\xff'), "not a safetensors file"}};
  for (const auto& [contents, words] : cases) {
    write_file(folder / "file", contents);
    EXPECT_TRUE(refused(folder / "file", words));
  }
  write_file(folder / "file", encode_safetensors({{"w", {"F2", {4}, "x"}}}));
  EXPECT_TRUE(refused(folder / "file", "dtype F2", ErrorCode::Unsupported));
  write_file(folder / "file", encode_safetensors({{"w", {"F4", {2, 3}, "xyz"}}}));
  EXPECT_TRUE(
      refused(folder / "file", "'w': the rows of the shape [2, 3] end inside a packed byte"));
}

TEST(SafetensorsHeader, KeepsEveryDTypeThatTheFormatHas) {
  for (const DType dtype : kAllDTypes) {
    const tools::Model model = {{"w", dtype, {3}}};
    if (dtype == DType::Complex32 || dtype == DType::Complex128 || dtype == DType::Float8E5M3Fnu ||
        dtype == DType::BComplex32 || dtype >= DType::Bits1x8) {
      EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"'w'", to_string(dtype)},
                             [&] { tools::safetensors::make_header(model); }));
      continue;
    }
    const std::string header = tools::safetensors::make_header(model);
    EXPECT_EQ(header.size() % 8, 0);
    const auto entries = tools::safetensors::parse_header(header.substr(8), total_bytes(model));
    EXPECT_EQ(entries.at(0).tensor, model[0]);
  }
}

}  // namespace
}  // namespace shardwire::test
