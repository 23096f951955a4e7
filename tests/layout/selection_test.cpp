#include "layout/selection.hpp"

#include <fstream>
#include <limits>

#include <boost/json/parse.hpp>
#include <boost/json/value.hpp>
#include <gtest/gtest.h>

#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "layout/mesh.hpp"
#include "tests/layout/reference.hpp"
#include "tests/support/errors.hpp"

namespace shardwire::layout {
namespace {

using test::fails_with;
using test::kHuge;
using Runs = std::vector<std::vector<Interval>>;

constexpr auto kInvalid = ErrorCode::InvalidArgument;
constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();

Selection held(std::string_view layout, std::int64_t rank, const Shape& shape) {
  return select(MeshLayout::parse(layout).slice(rank, shape.size()), shape);
}

bool is_whole(const Selection& selection, const Shape& global_shape) {
  return count_elements(local_shape(selection)) == count_elements(global_shape);
}

Shape to_shape(const boost::json::value& numbers) {
  Shape shape;
  for (const auto& number : numbers.as_array()) shape.push_back(number.as_int64());
  return shape;
}

Runs to_runs(const boost::json::value& dims) {
  Runs runs;
  for (const auto& dim : dims.as_array()) {
    runs.emplace_back();
    for (const auto& run : dim.as_array()) {
      runs.back().push_back({run.at(0).as_int64(), run.at(1).as_int64()});
    }
  }
  return runs;
}

/// Returns the number of layouts in the file.
int expect_recorded_layouts(const std::string& name) {
  std::ifstream file(SHARDWIRE_SOURCE_DIR "/tests/layout/data/" + name);
  int layouts = 0;
  for (std::string line; std::getline(file, line); ++layouts) {
    SCOPED_TRACE(line.substr(0, line.find("\"ranks\"")));
    const auto record = boost::json::parse(line);
    const Shape shape = to_shape(record.at("shape"));
    MeshLayout layout{to_shape(record.at("mesh"))};
    for (const auto& text : record.at("placements").as_array()) {
      layout.placements.push_back(Placement::parse(text.as_string().c_str()));
    }
    std::int64_t rank = 0;
    for (const auto& expected : record.at("ranks").as_array()) {
      const MeshSlice slice = layout.slice(rank++, shape.size());
      EXPECT_EQ(slice.coordinate, to_shape(expected.at("coordinate")));
      EXPECT_EQ(select(slice, shape).intervals, to_runs(expected.at("indices")));
      EXPECT_EQ(shardwire::local_shape(slice, shape), to_shape(expected.at("local_shape")));
    }
    EXPECT_EQ(rank, layout.world_size());
  }
  return layouts;
}

TEST(Mesh, MatchesPyTorch) {
  EXPECT_EQ(expect_recorded_layouts("cases.jsonl"), 362);
  EXPECT_EQ(expect_recorded_layouts("fsdp_tp_uneven.jsonl"), 14);
}

TEST(Mesh, CostsNothingPerIndex) {
  EXPECT_EQ(held("4:S(0)", 3, {kHuge}).intervals, (Runs{{{kHuge / 4 * 3, kHuge}}}));
  EXPECT_EQ(held("2:SS(0,2)", 1, {kHuge}).intervals,
            (Runs{{{kHuge / 4, kHuge / 2}, {kHuge / 4 * 3, kHuge}}}));
  const std::string groups_of_one = "2:SS(0," + std::to_string(kHuge) + ")";
  EXPECT_EQ(local_shape(held(groups_of_one, 0, {kHuge})), Shape{kHuge});
  EXPECT_EQ(local_shape(held(groups_of_one, 1, {kHuge})), Shape{0});
  EXPECT_EQ(held("2:S(0)", 1, {kLargest}).intervals, (Runs{{{(kLargest / 2) + 1, kLargest}}}));
}

TEST(Mesh, RefusesTooManyBoxes) {
  const auto refused = [](std::string_view layout, std::string_view boxes) {
    return fails_with(ErrorCode::LimitExceeded, {boxes, std::to_string(kMaxBoxesPerShard)},
                      [&] { held(layout, 0, {kHuge, 4096}); });
  };
  EXPECT_TRUE(refused("2:SS(0,1073741824)", "1073741824 boxes"));
  EXPECT_TRUE(refused("2x2:SS(0,2048),SS(1,1024)", "2097152 boxes"));
  EXPECT_EQ(local_shape(held("2x2:SS(0,1024),SS(1,1024)", 0, {kHuge, 4096})),
            (Shape{kHuge / 2, 2048}));
}

TEST(Mesh, ALayoutReplicatesATensorThatLacksTheDim) {
  EXPECT_EQ(to_string(held("2x2:S(0),S(1)", 3, {8})), "[4:8]");
  EXPECT_EQ(to_string(held("2:S(-2)", 1, {8})), "[0:8]");
  EXPECT_EQ(to_string(held("2:S(-2)", 1, {8, 3})), "[4:8, 0:3]");
  EXPECT_TRUE(is_whole(held("2:S(0)", 1, {}), {}));
  EXPECT_TRUE(fails_with(kInvalid, {"rank 4", "2x2:R,R"}, [] { held("2x2:R,R", 4, {8}); }));
}

TEST(Notation, ReadsEverySpellingOfAPlacement) {
  const std::vector<std::pair<std::string, std::string>> spellings = {
      {"R", "R"},
      {" Replicate( ) ", "R"},
      {"s(1)", "S(1)"},
      {"Shard(0)", "S(0)"},
      {"Shard( dim = -1 )", "S(-1)"},
      {"SS(0, 2)", "SS(0,2)"},
      {"_S(1, 3)", "SS(1,3)"},
      {"_StridedShard(dim=0, sf=2)", "SS(0,2)"},
      {"_StridedShard(-2, split_factor=4)", "SS(-2,4)"}};
  for (const auto& [text, plain] : spellings) EXPECT_EQ(to_string(Placement::parse(text)), plain);
}

TEST(Notation, RefusesOtherPlacementsByName) {
  for (const char* text : {"P", "P(sum)", "Partial(sum)", "_NormPartial(2)"}) {
    EXPECT_TRUE(fails_with(kInvalid, {text, "is Partial"}, [&] { Placement::parse(text); }));
  }
  for (const char* text :
       {"", "S", "S(", "S()", "S(x)", "S(1 2)", "S(0,2)", "S(0))", "S(sf=1)", "SS(0)", "SS(0,0)",
        "SS(0,-2)", "R(0)", "Ragged(0)", "S(99999999999999999999)"}) {
    EXPECT_TRUE(fails_with(kInvalid, {text}, [&] { Placement::parse(text); })) << text;
  }
}

TEST(Notation, ReadsLayouts) {
  const MeshLayout layout = MeshLayout::parse(" 2 X 3 : _StridedShard(dim=0, sf=3), Shard(0) ");
  EXPECT_EQ(to_string(layout), "2x3:SS(0,3),S(0)");
  EXPECT_EQ(layout.world_size(), 6);
  for (const char* text : {"(2, 3):(Replicate(), Shard(dim=1))", "2,3:[Replicate(), Shard(1)]"}) {
    EXPECT_EQ(to_string(MeshLayout::parse(text)), "2x3:R,S(1)");
  }
  EXPECT_EQ(to_string(MeshLayout::parse("(4,):(Shard(dim=0),)")), "4:S(0)");
  const std::vector<std::pair<const char*, const char*>> mistakes = {
      {"S(0)", "MESH:PLACEMENTS"}, {"2x:R,R", "'2x:R,R'"},
      {"2:R:R", "'2:R:R'"},        {"2x2:S(0)", "2 dims, not 1"},
      {"0:R", "below 1"},          {"4294967296x4294967296:R,R", "more than"}};
  for (const auto& mistake : mistakes) {
    EXPECT_TRUE(fails_with(kInvalid, {mistake.second}, [&] { MeshLayout::parse(mistake.first); }));
  }
}

TEST(Selection, DoesNotDependOnSpelling) {
  EXPECT_EQ(select(Whole{}, {4, 6}), select(Slice{{0, 0}, {4, 6}}, {4, 6}));
  EXPECT_EQ(held("2:S(1)", 1, {4, 6}), select(Slice{{0, 3}, {4, 3}}, {4, 6}));
  EXPECT_EQ(held("4:S(0)", 3, {5, 3}), select(Slice{{2, 0}, {0, 3}}, {5, 3}));
}

TEST(Selection, KnowsItsLocalShape) {
  EXPECT_EQ(shardwire::local_shape(Whole{}, {}), Shape{});
  EXPECT_EQ(shardwire::local_shape(Whole{}, {0, 3}), (Shape{0, 3}));
  EXPECT_EQ(shardwire::local_shape(Slice{{4, 1}, {0, 2}}, {4, 3}), (Shape{0, 2}));
  EXPECT_EQ(shardwire::local_shape(FlatSlice{2, 9}, {4, 3}), Shape{7});
}

TEST(Selection, IsWholeWhetherFlatOrNot) {
  for (const Shape& shape : {Shape{}, Shape{0, 3}, Shape{4, 3}}) {
    EXPECT_TRUE(is_whole(select(Whole{}, shape), shape));
  }
  EXPECT_TRUE(is_whole(select(FlatSlice{0, 12}, {4, 3}), {4, 3}));
  EXPECT_FALSE(is_whole(select(FlatSlice{1, 12}, {4, 3}), {4, 3}));
  EXPECT_FALSE(is_whole(held("2:S(1)", 0, {4, 3}), {4, 3}));
}

TEST(Selection, ReadsWellAsText) {
  EXPECT_EQ(to_string(held("6:SS(0,2)", 0, {12, 3})), "[0:1+6:7, 0:3]");
  EXPECT_EQ(to_string(held("2:SS(0,100)", 0, {200})), "[0:1+2:3+...+198:199 (100 runs)]");
  EXPECT_EQ(to_string(held("4:S(0)", 3, {5, 3})), "[0:0, 0:3]");
  EXPECT_EQ(to_string(select(FlatSlice{100, 900}, {1000})), "flat[100:900]");
}

TEST(Selection, RefusesASliceThatDoesNotFit) {
  const Placement rows{Placement::Kind::Shard, 0};
  const std::vector<std::pair<AnySlice, const char*>> mistakes = {
      {Slice{{0}, {4}}, "2 dims of the shape [4, 6]"},
      {Slice{{0, 4}, {4, 3}}, "[0, 4] and shape [4, 3] is out of range in dim 1"},
      {Slice{{-1, 0}, {1, 1}}, "dim 0"},
      {Slice{{0, 0}, {1, -1}}, "dim 1"},
      {Slice{{5, 0}, {0, 1}}, "dim 0"},
      {Slice{{kLargest, 0}, {kLargest, 1}}, "dim 0"},
      {FlatSlice{0, 25}, "0:25 is out of range for the 24 elements"},
      {FlatSlice{5, 4}, "5:4"},
      {FlatSlice{-1, 4}, "-1:4"},
      {MeshSlice{{2}, {rows}, {2}}, "coordinate [2] is not in the mesh [2]"},
      {MeshSlice{{2}, {rows}, {0, 0}}, "coordinate [0, 0]"},
      {MeshSlice{{2, 2}, {rows}, {0, 0}}, "one placement for each"},
      {MeshSlice{{2}, {{Placement::Kind::Shard, 2}}, {0}}, "S(2) names a dim"},
      {MeshSlice{{2}, {{Placement::Kind::StridedShard, 0, 0}}, {0}}, "SS(0,0)"}};
  for (const auto& mistake : mistakes) {
    EXPECT_TRUE(fails_with(kInvalid, {mistake.second}, [&] { select(mistake.first, {4, 6}); }));
  }
  EXPECT_TRUE(fails_with(kInvalid, {"overflows"}, [] { select(Whole{}, {kHuge, kHuge}); }));
  EXPECT_TRUE(fails_with(kInvalid, {"negative"}, [] { select(Whole{}, {-1}); }));
}

TEST(Selection, RefusesWhatSelectCouldNotHaveMade) {
  const std::vector<Selection> malformed = {{},
                                            {.intervals = Runs{{{0, 9}}}},
                                            {.intervals = Runs{{{-1, 2}}}},
                                            {.intervals = Runs{{{2, 2}}}},
                                            {.intervals = Runs{{{0, 2}, {2, 4}}}},
                                            {.intervals = Runs{{{4, 6}, {0, 2}}}},
                                            {.intervals = Runs{{{0, 2}}}, .flat = {{0, 2}}}};
  for (const Selection& selection : malformed) {
    EXPECT_TRUE(fails_with(kInvalid, {}, [&] { validate(selection, {8}); }))
        << to_string(selection);
  }
  EXPECT_NO_THROW(validate({.intervals = Runs{{{0, 2}, {3, 8}}}}, {8}));
}

}  // namespace
}  // namespace shardwire::layout
