// Placements and layouts as text.

#include <algorithm>
#include <initializer_list>
#include <optional>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "core/parsing.hpp"
#include "core/text.hpp"
#include "layout/mesh.hpp"

namespace shardwire {
namespace {

using Names = std::initializer_list<std::string_view>;

bool is_one_of(std::string_view word, Names names) {
  return std::ranges::find(names, word) != names.end();
}

/// Splits at each comma outside parentheses.
std::vector<std::string_view> split_placements(std::string_view text) {
  std::vector<std::string_view> pieces;
  std::size_t start = 0;
  std::int64_t depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '(') ++depth;
    if (text[i] == ')') --depth;
    if (text[i] != ',' || depth != 0) continue;
    pieces.push_back(text.substr(start, i - start));
    start = i + 1;
  }
  pieces.push_back(text.substr(start));
  return pieces;
}

/// Takes "2", or "NAME=2" for any of `names`.
std::optional<std::int64_t> parse_argument(std::string_view text, Names names) {
  const auto sides = split(text, "=");
  if (sides.size() > 2 || (sides.size() == 2 && !is_one_of(sides[0], names))) return std::nullopt;
  return to_number<std::int64_t>(sides.back());
}

std::optional<Placement> parse_call(std::string_view name, std::string_view argument_list) {
  if (is_one_of(name, {"r", "replicate"}) && argument_list.empty()) return Placement{};
  const auto arguments = split(argument_list, ",");
  const auto dim = parse_argument(arguments[0], {"dim"});
  if (!dim) return std::nullopt;
  if (is_one_of(name, {"s", "shard"}) && arguments.size() == 1) {
    return Placement{Placement::Kind::Shard, *dim};
  }
  if (is_one_of(name, {"ss", "_s", "stridedshard", "_stridedshard"}) && arguments.size() == 2) {
    const auto factor = parse_argument(arguments[1], {"sf", "split_factor"});
    if (factor) return Placement{Placement::Kind::StridedShard, *dim, *factor};
  }
  return std::nullopt;
}

}  // namespace

Placement Placement::parse(std::string_view text) {
  text = trim(text);
  const std::string lower = lowercase(text);
  const std::string_view call = lower;
  const std::size_t open = call.find('(');
  const std::string_view name = trim(call.substr(0, open));
  if (name == "p" || name.ends_with("partial")) {
    invalid("the placement '{}' is Partial: its values are not reduced yet; redistribute it first",
            text);
  }
  std::optional<Placement> placement;
  if (open == std::string_view::npos) {
    placement = parse_call(name, "");
  } else if (call.ends_with(')')) {
    placement = parse_call(name, trim(call.substr(open + 1, call.size() - open - 2)));
  }
  if (!placement) invalid("unknown placement '{}'; use R, S(DIM) or SS(DIM,SPLIT_FACTOR)", text);
  if (placement->split_factor < 1) invalid("the placement '{}' has a split factor below 1", text);
  return *placement;
}

std::string to_string(const Placement& placement) {
  switch (placement.kind) {
    case Placement::Kind::Shard:
      return fmt::format("S({})", placement.dim);
    case Placement::Kind::StridedShard:
      return fmt::format("SS({},{})", placement.dim, placement.split_factor);
    case Placement::Kind::Replicate:
      break;
  }
  return "R";
}

namespace layout {

MeshLayout MeshLayout::parse(std::string_view text) {
  const auto halves = split(text, ":");
  const std::optional<Shape> mesh = to_shape(halves.front());
  if (halves.size() != 2 || !mesh) {
    invalid("cannot read the layout '{}'; write MESH:PLACEMENTS, as in 4:S(0) or 2x2:R,S(1)", text);
  }
  MeshLayout layout{.mesh = *mesh, .placements = {}};
  for (const std::string_view piece : split_placements(unbracket(halves[1]))) {
    layout.placements.push_back(Placement::parse(piece));
  }
  static_cast<void>(layout.world_size());  // Refuses a mesh that does not fit the placements.
  return layout;
}

std::string to_string(const MeshLayout& layout) {
  std::vector<std::string> placements;
  placements.reserve(layout.placements.size());
  for (const Placement& placement : layout.placements) placements.push_back(to_string(placement));
  return fmt::format("{}:{}", fmt::join(layout.mesh, "x"), join(placements, ","));
}

}  // namespace layout
}  // namespace shardwire
