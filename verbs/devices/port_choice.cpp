#include "verbs/devices/port_choice.hpp"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "core/fail.hpp"

namespace shardwire::verbs {
namespace {

constexpr std::uint32_t kAmazonVendorId = 0x1d0f;

void check_device(const PortFacts& facts) {
  if (facts.device.vendor_id == kAmazonVendorId) {
    fail(ErrorCode::Unsupported,
         "EFA has no reliable connected queue pairs; use the transport libfabric");
  }
  if (facts.transport != IBV_TRANSPORT_IB) {
    fail(ErrorCode::Unsupported,
         "it is neither InfiniBand nor RoCE (iWARP, perhaps); use another transport");
  }
  if (facts.device.max_qp_init_rd_atom < 1 || facts.device.max_qp_rd_atom < 1 ||
      facts.device.max_sge_rd < 1) {
    fail(ErrorCode::Unsupported, "the device cannot do RDMA READs; use another transport");
  }
}

void check_port(const ibv_port_attr& port, const PortRequest& request) {
  if (port.state == IBV_PORT_INIT || port.state == IBV_PORT_ARMED) {
    fail(ErrorCode::Unsupported, "the link is up but not active; start a subnet manager");
  }
  if (port.state != IBV_PORT_ACTIVE) {
    fail(ErrorCode::Unsupported, "the port is down; check its cable and network interface");
  }
  if (request.pkey_index > 0 && request.pkey_index >= port.pkey_tbl_len) {
    fail(ErrorCode::Unsupported, "there is no partition key at index {}; the table holds {}",
         request.pkey_index, port.pkey_tbl_len);
  }
}

auto preference(const GidEntry& entry) {
  const bool roce = entry.fabric != Fabric::InfiniBand;
  return std::tuple(entry.fabric == Fabric::RoceV2, roce && !is_link_local(entry.gid),
                    is_ipv4(entry.gid), -entry.index);
}

}  // namespace

GidEntry choose_gid(const PortFacts& facts, const PortRequest& request) {
  check_device(facts);
  check_port(facts.port, request);

  std::vector<GidEntry> candidates;
  std::ranges::copy_if(facts.gids, std::back_inserter(candidates), [&](const GidEntry& entry) {
    return entry.gid != Gid{} && request.gid_index.value_or(entry.index) == entry.index;
  });
  if (!candidates.empty()) return std::ranges::max(candidates, {}, preference);
  if (request.gid_index) {
    fail(ErrorCode::Unsupported, "there is no GID at index {}; leave it out to have one chosen",
         *request.gid_index);
  }
  fail(ErrorCode::Unsupported, "the port has no GID; give its network interface an IP address");
}

}  // namespace shardwire::verbs
