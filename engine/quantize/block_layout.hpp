#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/tensor/block_fp8.hpp"
#include "layout/selection.hpp"
#include "shardwire/slice.hpp"

namespace shardwire::engine {

using BlockShape = std::array<std::int64_t, 2>;

/// The shape of a weight's scales.
Shape scale_shape(const Shape& shape, const BlockShape& block);
/// The scales of the blocks whose first elements are in `selection`. So scales are spread over the
/// ranks as their weight is, and overlap only where it does.
layout::Selection scale_selection(const layout::Selection& selection, const Shape& shape,
                                  const BlockShape& block);

/// How the blocks cut the shards that one rank quantises.
class BlockLayout {
 public:
  struct Shard {
    std::string key;
    Shape shape;  ///< Of the whole weight.
    layout::Selection selection;
    DType dtype = DType::Float32;
    Shape strides;  ///< Of the values, in bytes. Codes and scales are row-major.

    bool operator==(const Shard&) const = default;
  };

  /// Its addresses count from the shard's first value, first code and first scale.
  struct Held {
    std::size_t shard = 0;
    std::int64_t matrix = 0;  ///< Counts over the leading dims.
    fp8::Rectangle rectangle;
  };

  /// The blocks of a key form a grid, in which its matrices lie one below the other.
  struct Key {
    std::string name;
    Shape shape;
    std::int64_t grid_rows = 0;
    std::int64_t grid_columns = 0;
    std::vector<Held> held;
    /// Each block that this rank holds only some of lies in one of these rows or columns.
    std::vector<std::int64_t> straddling_rows;
    std::vector<std::int64_t> straddling_columns;

    [[nodiscard]] bool straddles() const {
      return !straddling_rows.empty() || !straddling_columns.empty();
    }
  };

  struct PieceInGrid {
    std::int64_t number = 0;  ///< In the table of largest magnitudes.
    std::int64_t row = 0;
    std::int64_t column = 0;
    fp8::Span rows;
    fp8::Span columns;

    [[nodiscard]] bool is_whole() const { return rows.is_whole() && columns.is_whole(); }
  };

  /// Refuses shards of one key that overlap.
  BlockLayout(std::vector<Shard> shards, const BlockShape& block);

  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }
  [[nodiscard]] const std::vector<Key>& keys() const { return keys_; }
  [[nodiscard]] std::int64_t pieces() const { return pieces_; }
  /// A key of which this rank holds part of a block, or null.
  [[nodiscard]] const Key* find_straddling() const;

  template <class Visitor>
  static void visit_pieces(const Held& held, const Visitor& visit) {
    const fp8::Axis& rows = held.rectangle.rows;
    const fp8::Axis& columns = held.rectangle.columns;
    const std::int64_t per_matrix = (rows.total + rows.block - 1) / rows.block;
    const std::int64_t first_row = (held.matrix * per_matrix) + rows.first_block();
    std::int64_t number = held.rectangle.first_piece;
    for (std::int64_t down = 0, high = rows.pieces(); down < high; ++down) {
      const fp8::Span span = rows.span(down);
      for (std::int64_t across = 0, wide = columns.pieces(); across < wide; ++across) {
        visit(PieceInGrid{number++, first_row + down, columns.first_block() + across, span,
                          columns.span(across)});
      }
    }
  }

 private:
  std::vector<Shard> shards_;
  std::vector<Key> keys_;
  std::int64_t pieces_ = 0;
};

}  // namespace shardwire::engine
