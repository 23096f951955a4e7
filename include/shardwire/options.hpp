#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/export.h"

namespace shardwire {

/// Any std::chrono duration converts to it, so `500ms` will do for a timeout.
using Seconds = std::chrono::duration<double>;

inline constexpr Seconds kDefaultTimeout{300};
inline constexpr Seconds kDefaultPatience{30};
inline constexpr std::int64_t kDefaultStagingBytes = std::int64_t{256} << 20;
inline constexpr std::int64_t kDefaultMaxSnapshots = 3;

/// How a strided copy crosses the wire.
enum class Method : std::uint8_t {
  Auto = 0,    ///< The cheapest by the cost model, for each copy.
  Direct = 1,  ///< One-sided, exactly the overlap.
  Span = 2,    ///< One-sided, reading across gaps and dropping them.
  Pack = 3,    ///< The owner gathers the runs first.
};

SHARDWIRE_API std::string_view to_string(Method method);
/// Takes "auto", "direct", "span" and "pack", in any case. Throws InvalidArgument for any other.
SHARDWIRE_API Method parse_method(std::string_view name);

/// What volumes, clients and endpoints have in common.
struct TransportOptions {
  /// From "local", "verbs", "libfabric", "tcp" and "ucx", in order of preference. Empty means those
  /// of the first four that work here, with "libfabric" only on EFA.
  std::vector<std::string> transports{};
  /// RDMA devices as NAME[:PORT[:GID_INDEX]], then any of ":tc=N", ":sl=N", ":pkey=INDEX",
  /// ":qps=N", ":timeout=N" and ":retries=N". Empty means every active port.
  std::vector<std::string> devices{};
  /// Empty means SHARDWIRE_TOKEN, or else the user's token file, which is made on first use.
  std::string token{};
  std::int64_t staging_bytes = kDefaultStagingBytes;
  /// Refuses a transport that cannot reach GPU memory, where it would stage it on the host.
  bool require_gpu_direct = false;
};

/// Running totals and current levels, by name.
using Counters = std::map<std::string, std::uint64_t>;

}  // namespace shardwire
