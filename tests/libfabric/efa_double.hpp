#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

/// A stand-in for libfabric with the efa provider, within one process. It demands all that the
/// provider's manual does, and ends reads in the reverse of the order in which they were posted.
namespace shardwire::test::efa {

struct Setup {
  std::vector<std::string> nics;
  bool emulates_reads = false;  ///< As on instances without RDMA, which lack efa-direct.
  bool reaches_gpus = true;
  std::size_t longest_read = std::size_t{1} << 20U;
  std::set<std::string> emulating;         ///< NICs that act as with FI_EFA_USE_DEVICE_RDMA=0.
  std::set<std::string> first_generation;  ///< NICs that are the device 0xefa0.
};

struct Census {
  /// Probes aside, by "READER<OWNER", which are NICs.
  std::map<std::string, std::uint64_t> bytes_read;
  int endpoints = 0;
  int addresses = 0;
  int registrations = 0;
  int dmabufs = 0;  ///< Those of the registrations that are by dmabuf.
  int reads_in_progress = 0;
  std::uint64_t polls = 0;
  std::vector<std::string> violations;
};

/// Starts afresh. Nothing may be open.
void install(const Setup& setup);
/// Reads from or by these NICs fail.
void cut_off(const std::set<std::string>& nics);
/// Reads from these NICs do not end.
void silence(const std::set<std::string>& nics);
/// These NICs register no more memory.
void refuse_memory(const std::set<std::string>& nics);
/// These NICs make no more endpoints.
void refuse_endpoints(const std::set<std::string>& nics);
/// While this is set, no read of more than a word ends.
void stall(bool stalled);
Census census();

}  // namespace shardwire::test::efa
