#pragma once

#include "shardwire/options.hpp"

namespace shardwire::verbs {

/// The times after which the transport takes another way, or tries one again.
struct Timeouts {
  /// Outlasts a queue pair's default ACK timeout of 537 ms, so that a lost probe is sent again.
  Seconds probe{0.75};
  Seconds only_probe{1};  ///< Where no other pair of ports is left to try.
  /// Jobs may be waiting for the answer, and the owner's NIC serves them even if its CPU does not.
  Seconds answer{2};
  Seconds keys{10};  ///< The owner may have to run a trial, and to pin gigabytes.
  /// Longer than a queue pair takes to give up by itself, unless `devices` says otherwise.
  Seconds trial{5};
  Seconds first_refusal{1};  ///< See `Refusal`.
};

/// Only tests change them, so that a busy machine does not decide which rail a job takes.
inline Timeouts& timeouts() {
  static Timeouts in_force;
  return in_force;
}

}  // namespace shardwire::verbs
