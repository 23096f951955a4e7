// The states of a queue pair, and posting to it.
#include <algorithm>
#include <span>

#include "tests/verbs/double/model.hpp"

namespace shardwire::test::nic {
namespace {

// mlx5 sizes every slot for the longest scatter list, and caps the whole queue.
constexpr std::uint64_t kMostQueueBytes = 2U << 20U;

constexpr int kInitMask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int kReceiveMask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int kSendMask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                          IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

int initialise(QueuePair& pair, const ibv_qp_attr& wanted) {
  if (wanted.port_num < 1 || wanted.port_num > device_of(pair.context).spec.ports.size()) {
    return model().violate("a queue pair names no port");
  }
  pair.settings.port_num = wanted.port_num;
  pair.settings.qp_access_flags = wanted.qp_access_flags;
  return 0;
}

int make_ready_to_receive(Locked& nic, QueuePair& pair, const ibv_qp_attr& wanted) {
  const Device& device = device_of(pair.context);
  if (wanted.ah_attr.port_num != pair.settings.port_num) {
    return nic->violate("the address vector is for another port");
  }
  if (wanted.path_mtu < IBV_MTU_256 ||
      wanted.path_mtu > device.spec.ports[pair.settings.port_num - 1].mtu) {
    return nic->violate("the path MTU is not within the port's");
  }
  if (wanted.max_dest_rd_atomic > device.spec.reads_served) {
    return nic->violate("max_dest_rd_atomic is above max_qp_rd_atom");
  }
  if (const int number = resolve_route(nic, device, wanted.ah_attr)) return number;
  nic->census.last_route = pair.settings.ah_attr = wanted.ah_attr;
  pair.settings.path_mtu = wanted.path_mtu;
  pair.settings.dest_qp_num = wanted.dest_qp_num;
  pair.settings.rq_psn = wanted.rq_psn;
  pair.settings.max_dest_rd_atomic = wanted.max_dest_rd_atomic;
  return 0;
}

int make_ready_to_send(QueuePair& pair, const ibv_qp_attr& wanted) {
  if (wanted.max_rd_atomic > device_of(pair.context).spec.reads_issued) {
    return model().violate("max_rd_atomic is above max_qp_init_rd_atom");
  }
  if (wanted.timeout == 0 || wanted.retry_cnt > 6) {
    return model().violate("a dead peer would be retried for ever");
  }
  pair.settings.sq_psn = wanted.sq_psn;
  pair.settings.rnr_retry = wanted.rnr_retry;
  model().census.last_ack_timeout = pair.settings.timeout = wanted.timeout;
  model().census.last_retries = wanted.retry_cnt;
  pair.settings.max_rd_atomic = wanted.max_rd_atomic;
  return 0;
}

int check_request(const QueuePair& pair, const ibv_send_wr& request) {
  Model& nic = model();
  if (pair.state != IBV_QPS_RTS && pair.state != IBV_QPS_ERR) {
    return nic.violate("a request was posted before RTS");
  }
  if (request.opcode != IBV_WR_RDMA_READ && request.opcode != IBV_WR_RDMA_WRITE &&
      request.opcode != IBV_WR_SEND) {
    return nic.violate("only READs, WRITEs and SENDs are modelled");
  }
  if (pair.posted - pair.freed == pair.capacity.max_send_wr) {
    return nic.violate("the send queue is full: only polling frees its slots", ENOMEM);
  }
  if (request.num_sge > static_cast<int>(pair.capacity.max_send_sge)) {
    return nic.violate("too many scatter entries", ENOMEM);
  }
  if (std::ranges::count(std::span(request.sg_list, request.num_sge), 0U, &ibv_sge::length) > 0) {
    return nic.violate("an empty scatter entry");
  }
  return nic.fault(Call::PostRequest);
}

void count_unanswered() {
  Model& nic = model();
  const auto others = std::ranges::count_if(nic.queue_pairs, [](const auto& entry) {
    const QueuePair& pair = entry.second;
    return pair.state == IBV_QPS_RTS && !pair.requests.empty() && find_responder(pair) == nullptr;
  });
  ++nic.census.unanswered;
  nic.census.most_unanswered = std::max(nic.census.most_unanswered, static_cast<int>(others) + 1);
}

}  // namespace

void enter_error_state(QueuePair& pair) {
  pair.state = IBV_QPS_ERR;
  pair.busy_since = Clock::now();
  model().changed.notify_all();
}

int post_send(ibv_qp* qp, ibv_send_wr* chain, ibv_send_wr** refused) {
  const Locked nic(qp->context);
  auto& pair = *static_cast<QueuePair*>(qp);
  if (nic.is_null) {
    for (const ibv_send_wr* request = chain; request != nullptr; request = request->next) {
      const bool signalled = (request->send_flags & IBV_SEND_SIGNALED) != 0;
      complete(pair, {request->wr_id, ++pair.posted, signalled}, IBV_WC_SUCCESS);
    }
    return 0;
  }
  ++nic->census.posts;
  nic->changed.notify_all();
  if (pair.posted == 0 && find_responder(pair) == nullptr) count_unanswered();
  if (pair.requests.empty()) pair.busy_since = Clock::now();
  for (ibv_send_wr* request = chain; request != nullptr; request = request->next) {
    if (const int number = check_request(pair, *request)) {
      *refused = request;
      return number;
    }
    const bool signalled = (request->send_flags & IBV_SEND_SIGNALED) != 0;
    pair.requests.push_back({.id = request->wr_id,
                             .position = ++pair.posted,
                             .signalled = signalled,
                             .write = request->opcode != IBV_WR_RDMA_READ,
                             .address = request->wr.rdma.remote_addr,
                             .key = request->wr.rdma.rkey,
                             .entries = {request->sg_list, request->sg_list + request->num_sge},
                             .sends = request->opcode == IBV_WR_SEND});
    ++nic->census.requests;
    nic->census.signalled += signalled ? 1 : 0;
  }
  return 0;
}

int post_receive(ibv_qp* qp, ibv_recv_wr* chain, ibv_recv_wr** refused) {
  const Locked nic;
  auto& pair = *static_cast<QueuePair*>(qp);
  nic->changed.notify_all();
  for (ibv_recv_wr* buffer = chain; buffer != nullptr; buffer = buffer->next) {
    if (pair.receives.size() == pair.capacity.max_recv_wr || buffer->num_sge != 1) {
      *refused = buffer;
      return nic->violate("a buffer does not fit the receive queue", ENOMEM);
    }
    pair.receives.push_back({.id = buffer->wr_id, .entries = {*buffer->sg_list}});
  }
  return 0;
}

extern "C" {

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  const Locked nic;
  const ibv_qp_init_attr& shape = *qp_init_attr;
  const DeviceSpec& spec = device_of(pd->context).spec;
  if (shape.qp_type != IBV_QPT_RC || shape.send_cq == nullptr || shape.recv_cq == nullptr ||
      shape.send_cq->context != pd->context || shape.recv_cq->context != pd->context) {
    return refuse(nic->violate("a queue pair must be RC, with completion queues of its device"));
  }
  if (static_cast<int>(shape.cap.max_send_wr) > spec.queue_depth ||
      static_cast<int>(shape.cap.max_send_sge) > spec.scatter_entries ||
      shape.cap.max_send_wr * (shape.cap.max_send_sge + 2) * sizeof(ibv_sge) > kMostQueueBytes) {
    return refuse(nic->violate("a send queue is too large"));
  }
  if (shape.sq_sig_all != 0) nic->violate("with sq_sig_all, polling writes tiny READs by the CPU");
  if (const int number = nic->fault(Call::CreateQueuePair)) return refuse(number);
  const std::uint32_t number = nic->next_number++;
  QueuePair& pair = nic->queue_pairs[number];
  pair.context = pd->context;
  pair.qp_context = shape.qp_context;
  pair.pd = pd;
  pair.send_cq = shape.send_cq;
  pair.recv_cq = shape.recv_cq;
  pair.qp_num = number;
  pair.state = IBV_QPS_RESET;
  pair.capacity = shape.cap;
  return &pair;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  Locked nic;
  auto& pair = *static_cast<QueuePair*>(qp);
  if (const int number = nic->fault(Call::ModifyQueuePair)) return number;
  if (attr->qp_state == IBV_QPS_ERR && attr_mask == IBV_QP_STATE) {
    if (pair.state == IBV_QPS_RTS) pair.lands_late = !pair.requests.empty();
    enter_error_state(pair);
    return 0;
  }
  const auto is_step = [&](ibv_qp_state from, ibv_qp_state to, int mask) {
    return pair.state == from && attr->qp_state == to && attr_mask == mask;
  };
  int number = 0;
  if (is_step(IBV_QPS_RESET, IBV_QPS_INIT, kInitMask)) {
    number = initialise(pair, *attr);
  } else if (is_step(IBV_QPS_INIT, IBV_QPS_RTR, kReceiveMask)) {
    number = make_ready_to_receive(nic, pair, *attr);
  } else if (is_step(IBV_QPS_RTR, IBV_QPS_RTS, kSendMask)) {
    number = make_ready_to_send(pair, *attr);
  } else {
    number = nic->violate("a change of state is out of order, or has the wrong attributes");
  }
  if (number == 0) pair.state = attr->qp_state;
  return number;
}

int ibv_destroy_qp(ibv_qp* qp) {
  Locked nic;
  if (const int number = nic->fault(Call::DestroyQueuePair)) return number;
  auto& pair = *static_cast<QueuePair*>(qp);
  const std::uint32_t number = pair.qp_num;
  pair.state = IBV_QPS_RESET;
  pair.requests.clear();
  discard_events(pair);
  nic->changed.wait(nic.lock, [&] { return pair.unacknowledged == 0; });
  for (ibv_cq* queue : {pair.send_cq, pair.recv_cq}) {
    std::erase_if(static_cast<CompletionQueue*>(queue)->entries,
                  [&](const auto& entry) { return entry.completion.qp_num == number; });
  }
  nic->queue_pairs.erase(number);
  return 0;
}

}  // extern "C"
}  // namespace shardwire::test::nic
