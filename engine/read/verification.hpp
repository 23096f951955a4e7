#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/read/read_plan.hpp"

namespace shardwire::engine {

/// Compares the pieces that one source has sent with its digests of them.
class Verification {
 public:
  Verification(const PlanSource& source, const Destinations& destinations);

  /// Requests for the digests, by the number of their first piece. Each is answered soon enough to
  /// tell an owner that works from one that is frozen.
  [[nodiscard]] std::map<std::size_t, Bytes> requests(LeaseId lease) const;
  void accept(std::size_t first_piece, const net::Reply& reply);
  /// Digests what has landed, and calls `between` after each piece.
  void measure(const std::function<void()>& between);
  /// Throws VerifyFailed unless the two agree. Adds the digests to their targets'.
  void conclude(std::map<std::size_t, std::uint64_t>& sums) const;

 private:
  const Destinations* destinations_;
  std::string address_;
  std::vector<Piece> pieces_;
  std::vector<std::optional<std::uint64_t>> expected_;
  std::vector<std::uint64_t> landed_;
};

}  // namespace shardwire::engine
