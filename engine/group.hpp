#pragma once

#include <cstdint>
#include <exception>
#include <vector>

#include "shardwire/client.hpp"

namespace shardwire::engine {

/// Where one rank of a group stands.
struct Vote {
  std::uint64_t completed_at = 0;  ///< Tells apart the starts of a run that keeps its name.
  std::uint64_t run = 0;           ///< 0 while it has none.
  std::uint64_t version = 0;
  bool ready = false;

  [[nodiscard]] bool same_start(const Vote& other) const {
    return completed_at == other.completed_at && run == other.run;
  }
};

/// Returns every rank's vote, or with no group this one's. If any rank brings a failure, all throw:
/// that rank its own, and the others an error with its code that names it.
std::vector<Vote> exchange_votes(const AllGather* group, const Vote& vote,
                                 const std::exception_ptr& failure, bool partial = false);

/// Runs `step`, and returns what it throws.
template <class Step>
std::exception_ptr attempt(const Step& step) {
  try {
    step();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace shardwire::engine
