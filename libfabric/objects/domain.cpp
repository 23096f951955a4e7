#include "libfabric/objects/domain.hpp"

#include <rdma/fi_endpoint.h>
#include <sys/uio.h>

#include <array>
#include <bit>
#include <utility>

#include "core/fail.hpp"
#include "core/mapping.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "libfabric/objects/later_api.hpp"
#include "verbs/devices/locked_memory.hpp"

namespace shardwire::libfabric {
namespace {

std::uint64_t rights_for(transport::Access access) {
  const std::uint64_t local = access == transport::Access::Published ? 0 : FI_READ;
  return local | (is_published(access) ? FI_REMOTE_READ : 0);
}

/// Otherwise efa would copy through the host where the NIC cannot reach the GPU.
bool forbid_cuda_calls(fid_ep* endpoint) {
  const bool permitted = false;
  return fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, kOptionCudaPermitted, &permitted,
                   sizeof permitted) == 0;
}

}  // namespace

Domain::Domain(Provider provider, Info info)
    : provider_(provider),
      info_(std::move(info)),
      name_(nic_name(*info_)),
      protocol_(provider == Provider::Efa ? info_->fabric_attr->name
                                          : info_->fabric_attr->prov_name),
      fabric_(open_object<fid_fabric>("open the fabric of " + name_,
                                      [&](auto made) {
                                        const auto settings = settings_for(provider);
                                        return library().fabric(info_->fabric_attr, made, nullptr);
                                      })),
      domain_(open_object<fid_domain>("open " + name_,
                                      [&](auto made) {
                                        const auto settings = settings_for(provider);
                                        return fi_domain(fabric_.get(), info_.get(), made, nullptr);
                                      })),
      emulates_reads_(provider == Provider::Tcp) {
  if (provider == Provider::Efa) ask_efa();
  if (provider == Provider::Verbs) refuse_cache();
}

void Domain::ask_efa() {
  const fi_device_attr* device = info_->nic != nullptr ? info_->nic->device_attr : nullptr;
  is_first_efa_ = device != nullptr && device->device_id != nullptr &&
                  std::string_view(device->device_id) == "0xefa0";
  const Owned<fid_ep> endpoint = make_endpoint();
  // A release that cannot say may emulate, except on the fabric that never does.
  emulates_reads_ = needs_progress();
  std::size_t size = sizeof emulates_reads_;
  fi_getopt(&endpoint->fid, FI_OPT_ENDPOINT, kOptionEmulatedRead, &emulates_reads_, &size);
  if ((info_->caps & FI_HMEM) == 0) {
    why_no_gpu_ = "this libfabric has no CUDA support; install the one of AWS's EFA installer";
  } else if (emulates_reads_ || !forbid_cuda_calls(endpoint.get())) {
    why_no_gpu_ = name_ + " has no GPUDirect RDMA on this type of instance";
  } else {
    why_no_gpu_.clear();
  }
}

void Domain::refuse_cache() const {
  const auto page = Mapping::anonymous(1);
  const transport::Memory memory{page->data(), 1};
  const MemoryRegion first = register_memory(memory, transport::Access::Both);
  const MemoryRegion second = register_memory(memory, transport::Access::Both);
  if (fi_mr_key(first.handle.get()) != fi_mr_key(second.handle.get())) return;
  fail(ErrorCode::Unsupported,
       "libfabric caches registrations, which would leave memory open to peers' writes; start this "
       "process with FI_MR_CACHE_MAX_COUNT=0");
}

Owned<fid_ep> Domain::make_endpoint() const {
  auto endpoint = open_object<fid_ep>("make an endpoint on " + name_, [&](auto made) {
    const auto settings = settings_for(provider_);
    return fi_endpoint(domain_.get(), info_.get(), made, nullptr);
  });
  if (why_no_gpu_.empty()) forbid_cuda_calls(endpoint.get());
  return endpoint;
}

MemoryRegion Domain::register_memory(const transport::Memory& memory, transport::Access access,
                                     const gpu::Dmabuf* dmabuf) const {
  const int mode = info_->domain_attr->mr_mode;
  const auto size = static_cast<std::size_t>(memory.size);
  const iovec range{memory.data, size};
  PaddedAttributes padded;
  fi_mr_attr& attributes = padded.attributes;
  attributes.iov_count = 1;
  attributes.access = rights_for(access);
  if ((mode & FI_MR_PROV_KEY) == 0) attributes.requested_key = random_id();
  if (memory.device.is_gpu()) {
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = memory.device.cuda_index;
  }

  fid_mr* made = nullptr;
  int status = -FI_ENOSYS;
  if (dmabuf != nullptr && library().api_version >= kDmabufVersion) {
    const DmabufRange buffer{dmabuf->file.get(), static_cast<std::uint64_t>(dmabuf->offset), size,
                             memory.data - dmabuf->offset};
    attributes.mr_iov = reinterpret_cast<const iovec*>(&buffer);
    status = fi_mr_regattr(domain_.get(), &attributes, kRegisterDmabuf, &made);
  }
  if (status != 0) {
    attributes.mr_iov = &range;
    status = fi_mr_regattr(domain_.get(), &attributes, 0, &made);
  }
  if (status != 0) {
    const std::string action = fmt::format("register {} with {}", format_bytes(size), name_);
    const bool pins = provider_ != Provider::Tcp && !memory.device.is_gpu();
    if (pins && -status < FI_ERRNO_OFFSET) verbs::fail_pinning(action, -status, memory.size);
    check(status, action);
  }
  return {Owned<fid_mr>(made),
          (mode & FI_MR_VIRT_ADDR) != 0 ? std::bit_cast<std::uintptr_t>(memory.data) : 0};
}

}  // namespace shardwire::libfabric
