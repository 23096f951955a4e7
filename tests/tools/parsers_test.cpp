#include <cmath>

#include <gtest/gtest.h>

#include "core/printable.hpp"
#include "tests/support/errors.hpp"
#include "tools/checkpoint/model.hpp"
#include "tools/cli/argument_values.hpp"
#include "tools/cli/record.hpp"
#include "tools/cli/slice_expression.hpp"
#include "tools/commands/command_line.hpp"
#include "tools/synthetic/codec.hpp"
#include "tools/synthetic/pattern.hpp"

namespace shardwire::tools {
namespace {

using test::fails_with;
constexpr ErrorCode kInvalid = ErrorCode::InvalidArgument;

SliceExpression::Resolved resolve(std::string_view text, const Shape& shape = {30, 40}) {
  return SliceExpression::parse(text).resolve(shape);
}

TEST(SliceExpression, ReadsNumPysSpellings) {
  const Slice rows{{10, 0}, {10, 40}};
  for (const char* text : {"10:20,:", " 10 : 20 , : ", "[10:20, :]", "10:20", "10:20,", "-20:-10",
                           "10:20:1,::", "10:20,...", "10:20,0:40", "...,10:20,-40:"}) {
    EXPECT_EQ(resolve(text).box, rows) << text;
    EXPECT_EQ(resolve(text).result_shape, rows.shape) << text;
  }
  EXPECT_EQ(resolve("..., -8:").box, (Slice{{0, 32}, {30, 8}}));
  EXPECT_EQ(resolve("30:30").box, (Slice{{30, 0}, {0, 40}}));
  EXPECT_EQ(resolve("...", {}).box, Slice{});
}

TEST(SliceExpression, AnIndexDropsItsDim) {
  EXPECT_EQ(resolve("-1, 2:5").box, (Slice{{29, 2}, {1, 3}}));
  EXPECT_EQ(resolve("-1, 2:5").result_shape, Shape{3});
  EXPECT_EQ(resolve("0, 0").result_shape, Shape{});
}

TEST(SliceExpression, RefusesWhatNumPyWouldClip) {
  for (const char* text : {"0:31", "31:", "-31:", "30", "-31", ":,41:", "-9223372036854775808:"}) {
    EXPECT_TRUE(fails_with(kInvalid, {"out of range", "[30, 40]"}, [&] { resolve(text); })) << text;
  }
  EXPECT_TRUE(fails_with(kInvalid, {"ends before it starts"}, [] { resolve("5:3"); }));
  EXPECT_TRUE(fails_with(kInvalid, {"3 dims", "has 2"}, [] { resolve(":,:,:"); }));
}

TEST(SliceExpression, RefusesBadSyntax) {
  for (const char* text : {"", "a:b", "1:2:3:4", "::2", "::-1", "1,,2", "...,...", "1.5", "[1:2",
                           "1 2", "0:9223372036854775808"}) {
    EXPECT_TRUE(fails_with(kInvalid, {}, [&] { SliceExpression::parse(text); })) << text;
  }
}

TEST(ArgumentValues, Shapes) {
  for (const char* text : {"2048x768", "2048X768", "2048 x 768", "2048,768", "(2048, 768)",
                           "[2048, 768]", "torch.Size([2048, 768])"}) {
    EXPECT_EQ(parse_shape(text), (Shape{2048, 768})) << text;
  }
  EXPECT_EQ(parse_shape("0x10"), (Shape{0, 10}));
  EXPECT_EQ(parse_shape("(5,)"), Shape{5});
  for (const char* text : {"", "4x", "x4", "4x-1", "4.0", "4*4", "2,048", "50,257x768"}) {
    EXPECT_TRUE(fails_with(kInvalid, {"2048x768"}, [&] { parse_shape(text); })) << text;
  }
  EXPECT_TRUE(fails_with(kInvalid, {"overflows"}, [] { parse_shape("4294967296x4294967296"); }));
}

TEST(ArgumentValues, NumbersAreDecimalAndInRange) {
  EXPECT_EQ(parse_index("010"), 10);
  EXPECT_EQ(parse_version("18446744073709551615"), UINT64_MAX);
  EXPECT_EQ(parse_seconds("2.5"), Seconds{2.5});
  EXPECT_TRUE(fails_with(kInvalid, {"'-1'"}, [] { parse_index("-1"); }));
  EXPECT_TRUE(fails_with(kInvalid, {"'0'"}, [] { parse_count("0"); }));
  EXPECT_TRUE(fails_with(kInvalid, {"'-1'"}, [] { parse_version("-1"); }));
  for (const char* text : {"nan", "-1", "0", "5m", ""}) {
    EXPECT_TRUE(fails_with(kInvalid, {"seconds"}, [&] { parse_seconds(text); })) << text;
  }
}

TEST(ArgumentValues, Lists) {
  EXPECT_EQ(parse_transports("Verbs, tcp"), (std::vector<std::string>{"verbs", "tcp"}));
  EXPECT_TRUE(fails_with(kInvalid, {"'rdma'", "verbs"}, [] { parse_transports("tcp,rdma"); }));
  EXPECT_TRUE(fails_with(kInvalid, {"empty"}, [] { parse_list("rxe0,,rxe1"); }));
}

TEST(Output, NamesStayPlainText) {
  EXPECT_EQ(printable("é\x1b[2J\n"), R"(é\x1b[2J\x0a)");
  EXPECT_EQ(printable("\xc2\x9b|\x9b|\xe2\x80\xa8|\xe2\x81\xa9|\xe2\x82"),
            R"(\xc2\x9b|\x9b|\xe2\x80\xa8|\xe2\x81\xa9|\xe2\x82)");
  EXPECT_EQ(printable("={0}, \"中\" %s"), "={0}, \"中\" %s");
  EXPECT_EQ(Record().add("key", "é\xff").text(), R"({"key":"é\\xff"})");
  EXPECT_EQ(Record().add("a\"", "x\n").add("b", Shape{1, -2}).add("c", true).add("d", 0.5).text(),
            R"({"a\"":"x\n","b":[1,-2],"c":true,"d":0.5})");
}

TEST(Record, KeepsItsOrderAndWritesReadableNumbers) {
  Record record;
  record.add("z", 1.5).add("y", std::vector{100.0, -1.0 / 3, 2.5e-7, 1234567.0, 0.0});
  record.add("x", Record().add("nan", NAN).add("inf", -INFINITY)).add("w", UINT64_MAX);
  record.add("1E0", "\\\",1.5E0,\xff\\").add("none", std::optional<double>());
  EXPECT_EQ(record.text(), R"({"z":1.5,"y":[100,-0.333333,2.5e-07,1.23457e+06,0],)"
                           R"("x":{"nan":null,"inf":null},"w":18446744073709551615,)"
                           R"("1E0":"\\\",1.5E0,\\xff\\","none":null})");
  EXPECT_EQ(record.csv_header(), "z,y,x,w,1E0,none\n");
  EXPECT_EQ(Record().add("a", 20.0).add("b", NAN).add("c", Shape{1, 2}).add("d", "\xff").csv_row(),
            "20,,\"[1,2]\",\\\\xff\n");
}

TEST(SyntheticJob, SurvivesItsTextAndNothingElseIsTaken) {
  const SyntheticVolumeJob job{.model = uniform_model({4, 6}, DType::BFloat16, 2),
                               .layout = layout::MeshLayout::parse("2:S(1)"),
                               .transport = {.transports = {"tcp"}, .token = "a\n\"\xff"},
                               .memory = SourceMemory::Caller,
                               .rank = 1};
  const std::string text = encode(job);
  EXPECT_EQ(text.find('\n'), std::string::npos);
  const auto read = decode<SyntheticVolumeJob>(text);
  EXPECT_EQ(read.model, job.model);
  EXPECT_EQ(read.transport.token, job.transport.token);
  EXPECT_EQ(encode(read), text);
  EXPECT_EQ(decode<VolumeFacts>(encode(VolumeFacts{.nonce = UINT64_MAX})).nonce, UINT64_MAX);

  std::string wrong_layout = text;
  wrong_layout.replace(text.find("S(1)"), 1, "Q");
  for (const std::string& wrong :
       {std::string(), text.substr(0, text.size() - 1), wrong_layout, encode(VolumeFacts{})}) {
    EXPECT_TRUE(fails_with(kInvalid, {"malformed"}, [&] { decode<SyntheticVolumeJob>(wrong); }));
  }
}

TEST(Pattern, TellsAWrongByteKeyOrPlaceFromTheRightOne) {
  const auto mesh = layout::MeshLayout::parse("2:S(1)");
  std::vector<Part> parts = shard_model(uniform_model({3, 5002}, DType::Int16, 2), mesh, 1);
  allocate_parts(parts);
  fill_with_pattern(parts);
  EXPECT_NO_THROW(verify_pattern(parts));

  Part other_key = parts[0];
  other_key.key = parts[1].key;
  EXPECT_TRUE(fails_with(ErrorCode::System, {"tensor.1"}, [&] { verify_pattern({other_key}); }));
  Part other_place = parts[0];
  other_place.slice = mesh.slice(0, 2);
  EXPECT_TRUE(fails_with(ErrorCode::System, {"tensor.0"}, [&] { verify_pattern({other_place}); }));
  static_cast<std::byte*>(parts[1].tensor.data)[15005] ^= std::byte{1};
  EXPECT_TRUE(
      fails_with(ErrorCode::System, {"byte 15005", "tensor.1"}, [&] { verify_pattern(parts); }));
}

}  // namespace
}  // namespace shardwire::tools
