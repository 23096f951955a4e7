#include "libfabric/objects/endpoint.hpp"

#include <rdma/fi_cm.h>

#include <algorithm>
#include <array>

#include "core/fail.hpp"

namespace shardwire::libfabric {
namespace {

constexpr std::size_t kGreatestDepth = 2048;

/// With a file descriptor to sleep on, which EFA's has only in recent releases.
Owned<fid_cq> open_completions(const Domain& domain, std::size_t size, int& events) {
  fi_cq_attr attributes{.size = size, .format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_FD};
  fid_cq* made = nullptr;
  if (fi_cq_open(domain.get(), &attributes, &made, nullptr) == 0) {
    Owned<fid_cq> queue(made);
    if (fi_control(&made->fid, FI_GETWAIT, &events) == 0) return queue;
  }
  events = -1;
  attributes.wait_obj = FI_WAIT_NONE;
  return open_object<fid_cq>("make a completion queue", [&](auto queue) {
    return fi_cq_open(domain.get(), &attributes, queue, nullptr);
  });
}

}  // namespace

Endpoint::Endpoint(const Domain& domain)
    : domain_(&domain),
      depth_(std::min(domain.info().tx_attr->size, kGreatestDepth)),
      completions_(open_completions(domain, 2 * depth_, events_)),
      addresses_(open_object<fid_av>("make an address vector",
                                     [&](auto made) {
                                       fi_av_attr attributes{.type = FI_AV_TABLE};
                                       return fi_av_open(domain.get(), &attributes, made, nullptr);
                                     })),
      endpoint_(domain.make_endpoint()),
      address_(FI_NAME_MAX) {
  check(fi_ep_bind(get(), &completions_->fid, FI_TRANSMIT | FI_RECV), "bind a completion queue");
  check(fi_ep_bind(get(), &addresses_->fid, 0), "bind an address vector");
  check(fi_enable(get()), "enable an endpoint on " + domain.name());
  std::size_t size = address_.size();
  check(fi_getname(&endpoint_->fid, address_.data(), &size), "find an endpoint's address");
  address_.resize(size);
}

PeerHandle Endpoint::insert(const Bytes& address) {
  if (const auto known = peers_.find(address); known != peers_.end()) return known->second;
  if (address.size() != address_.size()) {
    fail(ErrorCode::Unsupported, "the two ends' libfabric addresses are of different kinds");
  }
  // The provider takes no length, and goes by what the bytes say.
  Bytes padded = address;
  padded.resize(FI_NAME_MAX);
  fi_addr_t handle = FI_ADDR_NOTAVAIL;
  const int inserted = fi_av_insert(addresses_.get(), padded.data(), 1, &handle, 0, nullptr);
  check(inserted == 0 ? -FI_EADDRNOTAVAIL : inserted, "insert a peer's address");
  return peers_[address] = std::make_shared<fi_addr_t>(handle);
}

void Endpoint::remove_unused() {
  std::erase_if(peers_, [&](const auto& entry) {
    if (entry.second.use_count() > 1) return false;
    fi_addr_t handle = *entry.second;
    fi_av_remove(addresses_.get(), &handle, 1, 0);
    return true;
  });
}

bool Endpoint::poll(const Completion& completed) {
  std::array<fi_cq_entry, 64> entries{};
  const ssize_t count = fi_cq_read(completions_.get(), entries.data(), entries.size());
  for (ssize_t i = 0; i < count; ++i) completed(entries[i].op_context, {});
  if (count != -FI_EAVAIL) return count > 0;

  // Later releases fill in more fields.
  struct {
    fi_cq_err_entry entry;
    std::array<std::uint64_t, 8> later_fields;
  } padded{};
  fi_cq_err_entry& failed = padded.entry;
  if (fi_cq_readerr(completions_.get(), &failed, 0) <= 0) return false;
  std::string reason = explain(-failed.err);
  std::array<char, 512> buffer{};
  const char* detail = failed.prov_errno == 0
                           ? nullptr
                           : fi_cq_strerror(completions_.get(), failed.prov_errno, failed.err_data,
                                            buffer.data(), buffer.size());
  if (detail != nullptr && reason != detail) reason += fmt::format(" ({})", detail);
  completed(failed.op_context, reason);
  return true;
}

bool Endpoint::may_sleep() const {
  fid* queue = &completions_->fid;
  return events_ < 0 || fi_trywait(domain_->fabric(), &queue, 1) != -FI_EAGAIN;
}

}  // namespace shardwire::libfabric
