#pragma once

#include <optional>
#include <vector>

#include "shardwire/tensor.hpp"

namespace shardwire::engine {

/// A box of a key, and a view that holds it. The view may have several dims for one of the box's,
/// as (2, 3, 8) has for (6, 8).
class SplitView {
 public:
  /// None unless the view's shape is the box's with dims split.
  static std::optional<SplitView> of(const Slice& box, const TensorView& view);

  [[nodiscard]] const Slice& box() const { return box_; }
  [[nodiscard]] const TensorView& view() const { return view_; }

  /// How many views `unsplit` gives.
  [[nodiscard]] std::int64_t count_unsplit() const;
  /// The same elements, as views that have the shapes of their boxes.
  [[nodiscard]] std::vector<SplitView> unsplit() const;
  /// The same elements, as views of at most `elements` each.
  [[nodiscard]] std::vector<SplitView> cut(std::int64_t elements) const;

 private:
  struct Dim {
    std::size_t of_box = 0;
    std::int64_t step = 1;  ///< Indices of the box for each of its own.
  };

  /// The view's earlier dims for the same dim of the box must have one element.
  [[nodiscard]] SplitView narrow(std::size_t dim, std::int64_t start, std::int64_t count) const;
  [[nodiscard]] bool is_outer(std::size_t dim) const;

  Slice box_;
  TensorView view_;  ///< It has no dims of one element, until it is narrowed.
  std::vector<Dim> dims_;
};

}  // namespace shardwire::engine
