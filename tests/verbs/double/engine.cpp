// The NIC's own thread, which carries out requests and flushes queues.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <optional>
#include <span>
#include <tuple>
#include <utility>

#include "tests/verbs/double/model.hpp"

namespace shardwire::test::nic {
namespace {

// Long enough that whoever does not wait for the flush is caught by its late write.
constexpr std::chrono::milliseconds kFlushTime{2};
constexpr std::chrono::nanoseconds kAckTimeoutUnit{4096};
constexpr std::uint8_t kRetryForEver = 7;
constexpr Clock::time_point kNever = Clock::time_point::max();

const PortSpec& port_of(const QueuePair& pair) {
  return device_of(pair.context).spec.ports[pair.settings.port_num - 1];
}

bool sends_to(const QueuePair& from, const QueuePair& to) {
  return (from.state == IBV_QPS_RTR || from.state == IBV_QPS_RTS) &&
         from.settings.dest_qp_num == to.qp_num &&
         destination(device_of(from.context), from.settings.ah_attr) == &port_of(to);
}

/// Some bytes of a region.
struct Window {
  const Region* region = nullptr;
  std::uint64_t offset = 0;

  // These return false if the GPU has taken the pages away.
  [[nodiscard]] bool load(std::span<std::byte> bytes) const {
    if (region->on_gpu) {
      return !device_of(region->context).spec.reads_gpus ||
             region->on_gpu->read(offset, bytes.data(), bytes.size());
    }
    std::byte* const from = static_cast<std::byte*>(region->addr) + offset;
    // A NIC reads an aligned word whole, while its owner may be changing it.
    if (bytes.size() == 8 && std::bit_cast<std::uintptr_t>(from) % 8 == 0) {
      const std::uint64_t word = std::atomic_ref(*reinterpret_cast<std::uint64_t*>(from)).load();
      std::memcpy(bytes.data(), &word, sizeof word);
    } else {
      std::memcpy(bytes.data(), from, bytes.size());
    }
    return true;
  }
  [[nodiscard]] bool store(std::span<const std::byte> bytes) const {
    if (region->on_gpu) {
      return !device_of(region->context).spec.writes_gpus ||
             region->on_gpu->write(offset, bytes.data(), bytes.size());
    }
    std::memcpy(static_cast<std::byte*>(region->addr) + offset, bytes.data(), bytes.size());
    return true;
  }
};

std::optional<Window> translate(const ibv_pd* domain, std::uint32_t handle, std::uint64_t address,
                                std::uint64_t length, unsigned right) {
  const auto found = model().regions.find(handle);
  if (found == model().regions.end()) return std::nullopt;
  const Region& region = found->second;
  const std::uint64_t offset = address - region.address;
  const bool allowed = region.pd == domain && (region.access & right) == right &&
                       offset <= region.length && length <= region.length - offset;
  return allowed ? std::optional(Window{&region, offset}) : std::nullopt;
}

ibv_wc_status reject(QueuePair& responder, ibv_event_type event, ibv_wc_status status) {
  enter_error_state(responder);
  raise_event(responder.context, {.element = {.qp = &responder}, .event_type = event});
  return status;
}

/// Moves a request's bytes to or from its local entries.
ibv_wc_status move_locally(const QueuePair& pair, const Request& request,
                           std::span<std::byte> bytes) {
  const unsigned right = request.write ? 0 : IBV_ACCESS_LOCAL_WRITE;
  for (const ibv_sge& entry : request.entries) {
    const auto local = translate(pair.pd, entry.lkey, entry.addr, entry.length, right);
    const auto part = bytes.first(entry.length);
    if (!local || !(request.write ? local->load(part) : local->store(part)))
      return IBV_WC_LOC_PROT_ERR;
    bytes = bytes.subspan(entry.length);
  }
  return IBV_WC_SUCCESS;
}

void land_writes(QueuePair& responder, const Region& region) {
  const auto is_for_region = [&](const PostedWrite& write) {
    return write.handle == region.handle;
  };
  for (const PostedWrite& write : responder.posted_writes) {
    if (is_for_region(write)) std::ignore = Window{&region, write.offset}.store(write.bytes);
  }
  std::erase_if(responder.posted_writes, is_for_region);
}

std::uint64_t length_of(const Request& request) {
  std::uint64_t length = 0;
  for (const ibv_sge& entry : request.entries) length += entry.length;
  return length;
}

void count_way(const Region& region, std::uint64_t length, Crossings& crossings) {
  const Place& nic = device_of(region.context).spec.place;
  const Place memory = region.on_gpu ? place_of_gpu(region) : Place{};
  crossings.all += length;
  if (!region.on_gpu) crossings.host_memory += length;
  if (!region.on_gpu || memory.pcie_switch != nic.pcie_switch) crossings.root_complex += length;
  if (memory.socket != nic.socket) crossings.sockets += length;
}

void count_ways(const QueuePair& pair, const Request& request, const Region& remote) {
  Model& nic = model();
  const std::uint64_t length = length_of(request);
  if (length <= sizeof(std::uint64_t) || pair.context == remote.context) return;
  nic.census.bytes_served[device_of(remote.context).spec.name] += length;
  count_way(remote, length, nic.census.at_owners);
  for (const ibv_sge& entry : request.entries) {
    count_way(nic.regions.at(entry.lkey), entry.length, nic.census.at_readers);
  }
}

ibv_wc_status deliver(const QueuePair& pair, QueuePair& responder, const Request& request) {
  if (responder.receives.empty()) return IBV_WC_RNR_RETRY_EXC_ERR;
  std::vector<std::byte> bytes(length_of(request));
  if (const auto status = move_locally(pair, request, bytes); status != IBV_WC_SUCCESS)
    return status;
  Request buffer = std::move(responder.receives.front());
  responder.receives.pop_front();
  const bool fits = bytes.size() <= length_of(buffer);
  buffer.entries.front().length = bytes.size();
  if (!fits || move_locally(responder, buffer, bytes) != IBV_WC_SUCCESS) {
    model().violate("a SEND does not fit its buffer");
    return reject(responder, IBV_EVENT_QP_REQ_ERR, IBV_WC_REM_INV_REQ_ERR);
  }
  complete_receive(responder, buffer, bytes.size());
  return IBV_WC_SUCCESS;
}

ibv_wc_status carry_out(const QueuePair& pair, QueuePair& responder, const Request& request) {
  Model& nic = model();
  const std::uint64_t length = length_of(request);
  if (length > port_of(pair).max_message) {
    nic.violate("a request is above max_msg_sz");
    return IBV_WC_LOC_LEN_ERR;
  }
  if (length > port_of(responder).max_message ||
      pair.settings.path_mtu != responder.settings.path_mtu || pair.settings.max_rd_atomic == 0 ||
      pair.settings.max_rd_atomic > responder.settings.max_dest_rd_atomic) {
    nic.violate("the ends disagree on the message size, the MTU or the READs in flight");
    return reject(responder, IBV_EVENT_QP_REQ_ERR, IBV_WC_REM_INV_REQ_ERR);
  }
  if (request.sends) return deliver(pair, responder, request);
  if (length == 0) return IBV_WC_SUCCESS;
  const unsigned right = request.write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
  const auto remote =
      translate(responder.pd, request.key ^ kRemoteKeyBit, request.address, length, right);
  if (!remote || (responder.settings.qp_access_flags & right) == 0) {
    return reject(responder, IBV_EVENT_QP_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR);
  }
  std::vector<std::byte> bytes(length);
  if (!request.write) {
    land_writes(responder, *remote->region);
    if (!remote->load(bytes))
      return reject(responder, IBV_EVENT_QP_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR);
    if (nic.behaviour.corrupts_reads) bytes.front() = ~bytes.front();
  }
  if (const auto status = move_locally(pair, request, bytes); status != IBV_WC_SUCCESS)
    return status;
  if (request.write)
    responder.posted_writes.push_back({remote->region->handle, remote->offset, std::move(bytes)});
  count_ways(pair, request, *remote->region);
  auto& moved = request.write ? nic.census.bytes_written : nic.census.bytes_read;
  moved[device_of(pair.context).spec.name] += length;
  return IBV_WC_SUCCESS;
}

void flush(QueuePair& pair) {
  if (std::exchange(pair.lands_late, false) && !pair.requests.front().write) {
    std::vector late(length_of(pair.requests.front()), std::byte{0xf1});
    move_locally(pair, pair.requests.front(), late);
  }
  for (const Request& request : pair.requests) complete(pair, request, IBV_WC_WR_FLUSH_ERR);
  pair.requests.clear();
}

void advance(QueuePair& pair) {
  if (pair.state == IBV_QPS_ERR) {
    flush(pair);
    return;
  }
  QueuePair* responder = find_responder(pair);
  const Request& request = pair.requests.front();
  const ibv_wc_status status =
      responder != nullptr ? carry_out(pair, *responder, request) : IBV_WC_RETRY_EXC_ERR;
  complete(pair, request, status);
  pair.requests.pop_front();
  pair.busy_since = Clock::now();
  if (status != IBV_WC_SUCCESS) enter_error_state(pair);
}

Clock::time_point due_time(const Behaviour& behaviour, const QueuePair& pair) {
  if (pair.requests.empty() || behaviour.pace == Pace::Frozen || device_of(pair.context).dead) {
    return kNever;
  }
  if (pair.state == IBV_QPS_ERR) return pair.busy_since + kFlushTime;
  if (behaviour.pace == Pace::Stalled) return kNever;
  if (behaviour.pace == Pace::OnlyProbes && !is_probing(pair)) return kNever;
  const QueuePair* responder = find_responder(pair);
  if (responder == nullptr) return pair.busy_since + behaviour.retry_time;
  const bool lacks_buffer = pair.requests.front().sends && responder->receives.empty();
  if (lacks_buffer && pair.settings.rnr_retry == kRetryForEver) return kNever;
  if (device_of(pair.context).spec.name == behaviour.lossy_device) {
    return pair.busy_since + (kAckTimeoutUnit * (1LL << pair.settings.timeout));
  }
  return pair.busy_since + behaviour.read_time;
}

}  // namespace

bool is_probing(const QueuePair& pair) {
  const Request& oldest = pair.requests.front();
  return oldest.position == 1 && length_of(oldest) == sizeof(std::uint64_t);
}

QueuePair* find_responder(const QueuePair& pair) {
  const auto found = model().queue_pairs.find(pair.settings.dest_qp_num);
  if (found == model().queue_pairs.end()) return nullptr;
  QueuePair& peer = found->second;
  const bool answers =
      sends_to(peer, pair) && sends_to(pair, peer) && peer.settings.rq_psn == pair.settings.sq_psn;
  return answers ? &peer : nullptr;
}

void run_engine(Model& nic) {
  std::unique_lock lock(nic.mutex);
  while (!nic.stopping) {
    Clock::time_point next = kNever;
    for (auto& [number, pair] : nic.queue_pairs) {
      const Clock::time_point due = due_time(nic.behaviour, pair);
      if (due <= Clock::now()) advance(pair);
      next = std::min(next, due);
    }
    if (next > Clock::now()) {
      nic.changed.wait_until(lock, next);
    } else {
      // Lets posts, polls and cancels fall between any two requests.
      lock.unlock();
      lock.lock();
    }
  }
}

}  // namespace shardwire::test::nic
