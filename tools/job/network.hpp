#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "shardwire/options.hpp"
#include "shardwire/report.hpp"
#include "tools/job/job_plan.hpp"

namespace shardwire::tools::job {

/// The hosts of both sides. Each rank has a GPU, and neighbouring GPUs share a NIC.
struct Network {
  std::int64_t gpus_per_host = 8;
  std::optional<std::int64_t> nics_per_host;  ///< By default one for each GPU.
  double bytes_per_second = 50e9;
  double requests_per_second = 2.5e6;

  [[nodiscard]] std::int64_t nics() const { return nics_per_host.value_or(gpus_per_host); }
  [[nodiscard]] Seconds time_for_bytes(std::uint64_t bytes) const {
    return Seconds(static_cast<double>(bytes) / bytes_per_second);
  }
  [[nodiscard]] Seconds time_for_requests(std::uint64_t requests) const {
    return Seconds(static_cast<double>(requests) / requests_per_second);
  }
};

struct NicLoad {
  std::string_view side;  ///< "trainer" or "worker".
  std::int64_t host = 0;  ///< Among those of its side.
  std::int64_t nic = 0;   ///< On its host.
  Traffic traffic;
  Seconds time{};  ///< That of its wire bytes or of its requests, whichever is longer.
};

/// The trainers' NICs, and then the workers'.
std::vector<NicLoad> load_nics(const JobTraffic& traffic, const Network& network);

/// Bytes a second, from "400Gb/s", "400G" or "50GB/s".
double parse_nic_rate(std::string_view text);
/// From "2.5M" or "2500000".
double parse_request_rate(std::string_view text);

}  // namespace shardwire::tools::job
