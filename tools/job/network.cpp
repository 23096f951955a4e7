#include "tools/job/network.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "core/fail.hpp"
#include "core/parsing.hpp"
#include "core/text.hpp"
#include "datapath/reports.hpp"

namespace shardwire::tools::job {
namespace {

void add_side(std::vector<NicLoad>& loads, std::string_view side, const std::vector<Traffic>& ranks,
              const Network& network) {
  for (std::int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    const std::int64_t host = rank / network.gpus_per_host;
    const std::int64_t nic = rank % network.gpus_per_host * network.nics() / network.gpus_per_host;
    if (rank == 0 || loads.back().host != host || loads.back().nic != nic) {
      loads.push_back({side, host, nic});
    }
    NicLoad& load = loads.back();
    datapath::accumulate(load.traffic, ranks[rank]);
    load.time = std::max(network.time_for_bytes(load.traffic.wire_bytes),
                         network.time_for_requests(load.traffic.operations));
  }
}

bool remove_suffix(std::string_view& text, std::string_view suffix) {
  if (lowercase(text).ends_with(suffix)) {
    text.remove_suffix(suffix.size());
    return true;
  }
  return false;
}

/// A number of 1 or more, which may end in k, M, G or T.
std::optional<double> to_rate(std::string_view text) {
  text = trim(text);
  double factor = 1;
  for (const std::string_view prefix : {"k", "m", "g", "t", ""}) {
    factor = prefix.empty() ? 1 : factor * 1e3;
    if (remove_suffix(text, prefix)) break;
  }
  const double rate = to_number<double>(text).value_or(0) * factor;
  if (!std::isfinite(rate) || rate < 1) return std::nullopt;
  return rate;
}

}  // namespace

std::vector<NicLoad> load_nics(const JobTraffic& traffic, const Network& network) {
  std::vector<NicLoad> loads;
  add_side(loads, "trainer", traffic.trainers, network);
  add_side(loads, "worker", traffic.workers, network);
  return loads;
}

double parse_nic_rate(std::string_view text) {
  std::string_view rest = trim(text);
  if (!remove_suffix(rest, "/s")) remove_suffix(rest, "ps");
  const bool in_bytes = rest.ends_with('B');
  if (!remove_suffix(rest, "bit")) remove_suffix(rest, "b");
  const std::optional<double> rate = to_rate(rest);
  // A bare 400 means gigabits to people, and bits to a program.
  if (!rate || to_number<double>(rest)) {
    invalid("expected a rate such as 400Gb/s or 50GB/s, not '{}'", text);
  }
  return in_bytes ? *rate : *rate / 8;
}

double parse_request_rate(std::string_view text) {
  std::string_view rest = trim(text);
  remove_suffix(rest, "/s");
  const std::optional<double> rate = to_rate(rest);
  if (!rate) invalid("expected requests a second, such as 2.5M, not '{}'", text);
  return *rate;
}

}  // namespace shardwire::tools::job
