#include "verbs/queues/queue_pair.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <tuple>

#include "core/fail.hpp"
#include "core/random.hpp"

namespace shardwire::verbs {
namespace {

constexpr std::uint8_t kHopLimit = 255;
constexpr int kMostReadsInFlight = 128;
constexpr std::uint32_t kPacketNumbers = 1U << 24U;
constexpr int kSubnetBits = 64;
// A SEND that finds no buffer is repeated every 0.64 ms, until its job is cancelled.
constexpr std::uint8_t kPauseWithoutBuffer = 12;
constexpr std::uint8_t kRetryForEver = 7;

}  // namespace

ibv_ah_attr Path::address_vector() const {
  ibv_ah_attr vector{.sl = port->settings.service_level, .port_num = port->number};
  const bool infiniband = local.fabric == Fabric::InfiniBand;
  if (infiniband) vector.dlid = remote.lid;
  if (!infiniband || local.needs_global_route || remote.needs_global_route ||
      common_prefix(local.gid, remote.gid) < kSubnetBits) {
    vector.is_global = 1;
    vector.grh = {.dgid = std::bit_cast<ibv_gid>(remote.gid),
                  .sgid_index = port->gid.index,
                  .hop_limit = kHopLimit,
                  .traffic_class = port->settings.traffic_class};
  }
  return vector;
}

QueuePair QueuePair::for_reader(const Port& port, ibv_cq* completions, std::uint32_t depth,
                                std::uint32_t scatter_entries, void* context) {
  const ibv_qp_init_attr shape{
      .qp_context = context,
      .send_cq = completions,
      .cap = {.max_send_wr = depth, .max_recv_wr = 1, .max_send_sge = scatter_entries}};
  return {port, shape, 0, port.device->limits().max_qp_init_rd_atom};
}

QueuePair QueuePair::for_owner(const Port& port, std::uint8_t reads_in_flight, ibv_cq* completions,
                               std::uint32_t receives) {
  const ibv_qp_init_attr shape{
      .send_cq = port.device->idle_completions(),
      .recv_cq = completions,
      .cap = {.max_send_wr = 1, .max_recv_wr = receives, .max_send_sge = 1}};
  return {port, shape, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
          std::min<int>(reads_in_flight, port.device->limits().max_qp_rd_atom)};
}

QueuePair::QueuePair(const Port& port, ibv_qp_init_attr shape, unsigned peer_rights,
                     int reads_in_flight) {
  const Device& device = *port.device;
  shape.qp_type = IBV_QPT_RC;
  if (shape.recv_cq == nullptr) shape.recv_cq = device.idle_completions();
  shape.cap.max_recv_sge = 1;
  pair_ = device.own(driver().create_qp(device.domain(), &shape), "create a queue pair");
  end_ = {
      .number = pair_->qp_num,
      .first_packet = static_cast<std::uint32_t>(random_id() % kPacketNumbers),
      .reads_in_flight = static_cast<std::uint8_t>(std::min(reads_in_flight, kMostReadsInFlight))};
  modify({.qp_state = IBV_QPS_INIT,
          .qp_access_flags = peer_rights,
          .pkey_index = port.settings.pkey_index,
          .port_num = port.number},
         IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT, "initialise a queue pair");
}

void QueuePair::connect(const Path& path, const QueueEnd& peer) {
  // Both ends arrive at the same number. A device's limits for the two directions may differ.
  const int reads = std::min(end_.reads_in_flight, peer.reads_in_flight);
  const ibv_device_attr& limits = path.device().limits();
  modify({.qp_state = IBV_QPS_RTR,
          .path_mtu = std::min(path.local.mtu, path.remote.mtu),
          .rq_psn = peer.first_packet,
          .dest_qp_num = peer.number,
          .ah_attr = path.address_vector(),
          .max_dest_rd_atomic = static_cast<std::uint8_t>(std::min(reads, limits.max_qp_rd_atom)),
          .min_rnr_timer = kPauseWithoutBuffer},
         IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_DEST_QPN | IBV_QP_AV | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         "route a queue pair");
  modify({.qp_state = IBV_QPS_RTS,
          .sq_psn = end_.first_packet,
          .max_rd_atomic = static_cast<std::uint8_t>(std::min(reads, limits.max_qp_init_rd_atom)),
          .timeout = path.port->settings.ack_timeout,
          .retry_cnt = path.port->settings.retries,
          .rnr_retry = kRetryForEver},
         IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
             IBV_QP_RNR_RETRY,
         "start a queue pair");
}

bool QueuePair::flush() {
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  return driver().modify_qp(pair_.get(), &attributes, IBV_QP_STATE) == 0;
}

bool QueuePair::destroy() {
  if (!pair_) return true;
  // EIO means that the kernel has taken the whole device from this process.
  if (const int number = driver().destroy_qp(get()); number != 0 && number != EIO) return false;
  std::ignore = pair_.release();
  return true;
}

void QueuePair::modify(ibv_qp_attr attributes, int mask, const char* action) {
  const int number = driver().modify_qp(pair_.get(), &attributes, mask | IBV_QP_STATE);
  if (number != 0) fail_system(action, number);
}

}  // namespace shardwire::verbs
