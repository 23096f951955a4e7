#include "engine/quantize/agreement.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <utility>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "engine/records/key_names.hpp"

// Only a maximum can be taken over the ranks. To gather instead, each rank writes to a place of its
// own among zeros. No list here grows with the ranks times the keys.

namespace shardwire::engine {
namespace {

using Key = BlockLayout::Key;

/// A hash in numbers that are not negative, so that they outlast the zeros of other ranks.
using Id = std::array<std::int32_t, 2>;

Id id_from(std::uint64_t hash) {
  return {static_cast<std::int32_t>(hash >> 33U), static_cast<std::int32_t>(hash & 0x7fffffffU)};
}

Id id_of(const Key& key) {
  return id_from(mix_bytes(mix_bytes(1, key.name), std::as_bytes(std::span(key.shape))));
}

Id id_of(const std::string& pattern) {
  return id_from(mix_bytes(2, pattern));
}

Id id_of(const BlockFP8& settings) {
  const std::array<std::int64_t, 4> all = {settings.block[0], settings.block[1],
                                           std::bit_cast<std::int32_t>(settings.eps),
                                           static_cast<std::int64_t>(settings.scale)};
  return id_from(mix_bytes(3, std::as_bytes(std::span(all))));
}

/// A key that a rank holds, or with an empty grid, a pattern that matches there.
struct Listed {
  Id id{};
  std::int32_t grid_rows = 0;
  std::int32_t grid_columns = 0;
};

struct RankSummary {
  std::int32_t present = 0;
  Id settings{};
  Id list{};
  std::int32_t list_size = 0;
  std::int32_t keys = 0;
};

template <class Record>
void reduce_records(const QuantizerGroup& group, std::vector<Record>& records,
                    const std::exception_ptr& failure = nullptr) {
  const auto bytes = std::as_writable_bytes(std::span(records));
  QuantizerGroup::Numbers numbers(bytes.size() / sizeof(std::int32_t));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(numbers)).begin());
  group.reduce(numbers, failure);
  std::ranges::copy(std::as_bytes(std::span(numbers)), bytes.begin());
}

std::vector<Listed> list_of(const QuantizedShards& shards, const BlockFP8& settings) {
  std::vector<Listed> list;
  for (const Key& key : shards.layout.keys()) {
    list.push_back({id_of(key), static_cast<std::int32_t>(key.grid_rows),
                    static_cast<std::int32_t>(key.grid_columns)});
  }
  for (const std::string& pattern : settings.keys) {
    if (std::ranges::count(shards.unmatched, pattern) == 0) list.push_back({id_of(pattern)});
  }
  return list;
}

/// The grids of all ranks' keys, and which of their rows and columns have shared slots.
class SharedGrids {
 public:
  /// The slots of one key. A row that straddles has one for each block, and any other row has one
  /// for each column that straddles.
  struct KeySlots {
    std::span<const std::int32_t> rows;
    std::span<const std::int32_t> columns;
    std::vector<std::int64_t> row_starts;
    std::vector<std::int64_t> column_numbers;

    [[nodiscard]] std::optional<std::int64_t> find(std::int64_t row, std::int64_t column) const {
      if (rows.empty()) return {};
      if (rows[row] != 0) return row_starts[row] + column;
      if (columns[column] != 0) return row_starts[row] + column_numbers[column];
      return {};
    }
  };

  /// Ranks with equal lists, as those of one pipeline stage have, write to the same place.
  void gather(const QuantizerGroup& group, std::span<const RankSummary> ranks,
              const std::vector<Listed>& own) {
    std::map<Id, std::size_t> starts;
    std::size_t size = 0;
    for (const RankSummary& rank : ranks) {
      if (starts.try_emplace(rank.list, size).second) size += rank.list_size;
    }
    std::vector<Listed> all(size);
    std::ranges::copy(own, std::span(all).subspan(starts.at(ranks[group.rank()].list)).begin());
    reduce_records(group, all);
    for (const Listed& listed : all) {
      grids_.try_emplace(listed.id, Grid{listed.grid_rows, listed.grid_columns});
    }
  }

  void mark_straddling(const QuantizerGroup& group, const BlockLayout& layout) {
    std::size_t size = 0;
    for (auto& [id, grid] : grids_) {
      grid.first_flag = std::exchange(size, size + grid.rows + grid.columns);
    }
    flags_.resize(size);
    for (const Key& key : layout.keys()) {
      const Grid& grid = grids_.at(id_of(key));
      const std::span flags = std::span(flags_).subspan(grid.first_flag);
      for (const std::int64_t row : key.straddling_rows) flags[row] = 1;
      for (const std::int64_t column : key.straddling_columns) flags[grid.rows + column] = 1;
    }
    group.reduce(flags_);
    for (auto& [id, grid] : grids_) {
      const std::int64_t rows = std::ranges::count(row_flags(grid), 1);
      grid.first_slot = slots_;
      slots_ +=
          (rows * grid.columns) + ((grid.rows - rows) * std::ranges::count(column_flags(grid), 1));
    }
  }

  [[nodiscard]] bool contains(const Id& id) const { return grids_.contains(id); }
  [[nodiscard]] std::int64_t slots() const { return slots_; }

  [[nodiscard]] KeySlots slots_of(const Key& key) const {
    if (slots_ == 0) return {};
    const Grid& grid = grids_.at(id_of(key));
    KeySlots slots{row_flags(grid), column_flags(grid)};
    std::int64_t columns = 0;
    for (const std::int32_t flag : slots.columns) {
      slots.column_numbers.push_back(std::exchange(columns, columns + flag));
    }
    for (std::int64_t next = grid.first_slot; const std::int32_t flag : slots.rows) {
      slots.row_starts.push_back(std::exchange(next, next + (flag != 0 ? grid.columns : columns)));
    }
    return slots;
  }

 private:
  struct Grid {
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    std::size_t first_flag = 0;
    std::int64_t first_slot = 0;
  };

  [[nodiscard]] std::span<const std::int32_t> row_flags(const Grid& grid) const {
    return std::span(flags_).subspan(grid.first_flag, grid.rows);
  }
  [[nodiscard]] std::span<const std::int32_t> column_flags(const Grid& grid) const {
    return std::span(flags_).subspan(grid.first_flag + grid.rows, grid.columns);
  }

  std::map<Id, Grid> grids_;
  QuantizerGroup::Numbers flags_;
  std::int64_t slots_ = 0;
};

/// Calls `visit(key, piece, shared slot if any)`.
template <class Visitor>
void visit_slots(const BlockLayout& layout, const SharedGrids& grids, const Visitor& visit) {
  for (const Key& key : layout.keys()) {
    const SharedGrids::KeySlots slots = grids.slots_of(key);
    for (const BlockLayout::Held& held : key.held) {
      BlockLayout::visit_pieces(held, [&](const BlockLayout::PieceInGrid& piece) {
        visit(key, piece, slots.find(piece.row, piece.column));
      });
    }
  }
}

Slots link_pieces(const BlockLayout& layout, const SharedGrids& grids) {
  Slots slots{.shared = grids.slots(), .total = grids.slots()};
  std::map<std::tuple<const Key*, std::int64_t, std::int64_t>, std::int64_t> local;
  visit_slots(layout, grids, [&](const Key& key, const auto& piece, auto slot) {
    if (!slot && !piece.is_whole()) {
      const auto [found, is_new] = local.try_emplace({&key, piece.row, piece.column}, slots.total);
      slots.total += is_new ? 1 : 0;
      slot = found->second;
    }
    if (slot) slots.links.push_back({piece.number, *slot});
  });
  return slots;
}

/// A group that lacks some of a block would give it a wrong scale, and no reader could tell. If
/// several groups have each some of a block, only one has its first element.
const Key* find_lacking(const QuantizerGroup& group, const BlockLayout& layout,
                        const SharedGrids& grids) {
  if (grids.slots() == 0) return nullptr;
  const Key* lacking = nullptr;
  for (const auto corner : {&fp8::Span::starts_block, &fp8::Span::ends_block}) {
    QuantizerGroup::Numbers held(grids.slots());
    visit_slots(layout, grids, [&](const Key&, const auto& piece, auto slot) {
      if (slot && piece.rows.*corner && piece.columns.*corner) held[*slot] = 1;
    });
    group.reduce(held);
    visit_slots(layout, grids, [&](const Key& key, const auto&, auto slot) {
      if (slot && held[*slot] == 0 && lacking == nullptr) lacking = &key;
    });
  }
  return lacking;
}

void check_all_match(const QuantizedShards& shards, const SharedGrids& grids,
                     std::span<const RankSummary> ranks) {
  for (const std::string& pattern : shards.unmatched) {
    if (!grids.contains(id_of(pattern))) refuse_unmatched_quantized(pattern, shards.keys->keys);
  }
  if (std::ranges::max(ranks, {}, &RankSummary::keys).keys == 0) {
    invalid("quantize leaves no key to quantise; name the weights in its keys, or exclude fewer");
  }
}

}  // namespace

void refuse_unmatched_quantized(const std::string& pattern, const std::vector<std::string>& keys) {
  invalid("'{}' in the keys to quantise matches no key; correct it or leave it out{}", pattern,
          describe_nearest(pattern, keys));
}

Slots local_slots(const BlockLayout& layout) {
  return link_pieces(layout, {});
}

Agreement agree_on_slots(const QuantizerGroup& group, const BlockFP8& settings,
                         const QuantizedShards* shards, const std::exception_ptr& failure) {
  const auto list = failure ? std::vector<Listed>{} : list_of(*shards, settings);
  std::vector<RankSummary> ranks(group.world_size());
  ranks[group.rank()] = {1, id_of(settings), id_from(mix_bytes(4, std::as_bytes(std::span(list)))),
                         static_cast<std::int32_t>(list.size()),
                         failure ? 0 : static_cast<std::int32_t>(shards->layout.keys().size())};
  reduce_records(group, ranks, failure);

  const BlockLayout& layout = shards->layout;
  Agreement agreement{.ranks = 0};
  for (const RankSummary& rank : ranks) {
    agreement.ranks += rank.present;
    if (rank.present != 0 && rank.settings != id_of(settings)) {
      invalid("ranks {} and {} quantise with different blocks, eps or scales", group.rank(),
              &rank - ranks.data());
    }
  }
  if (const Key* key = layout.find_straddling(); key != nullptr && agreement.ranks == 1) {
    invalid(
        "cannot quantise '{}': this rank holds only some of a {} x {} block; pass rank, "
        "world_size, and a group of all the ranks that hold any of it",
        key->name, settings.block[0], settings.block[1]);
  }

  SharedGrids grids;
  grids.gather(group, ranks, list);
  grids.mark_straddling(group, layout);
  const Key* lacking = find_lacking(group, layout, grids);
  const std::exception_ptr refusal = attempt([&] {
    if (lacking != nullptr) {
      invalid(
          "cannot quantise '{}': its blocks reach into shards that no rank of the group holds; "
          "pass a group of all the ranks that hold any of it",
          lacking->name);
    }
    if (agreement.ranks == ranks.size()) check_all_match(*shards, grids, ranks);
    agreement.slots = link_pieces(layout, grids);
  });
  group.confirm(refusal);
  return agreement;
}

}  // namespace shardwire::engine
