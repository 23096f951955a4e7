#include "tests/libfabric/efa_double.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sys/uio.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>

#include "libfabric/objects/later_api.hpp"
#include "tests/gpu/double/control.hpp"

namespace shardwire::test::efa {
namespace {

constexpr int kModes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
constexpr std::size_t kQueueDepth = 16;
constexpr std::size_t kWord = 8;

struct Domain : fid_domain {
  std::string nic;
};
struct Region : fid_mr {
  const Domain* domain = nullptr;
  std::byte* data = nullptr;
  std::size_t size = 0;
  std::uint64_t access = 0;
  bool by_dmabuf = false;
  std::unique_ptr<cuda::NicPages> on_gpu;

  [[nodiscard]] bool holds(const std::byte* start, std::size_t length) const {
    return start >= data && start + length <= data + size;
  }
};
struct Addresses : fid_av {
  std::map<fi_addr_t, std::uint64_t> peers;
};
struct Read {
  std::byte* to;
  std::size_t length;
  Region* local;
  std::uint64_t peer;
  const std::byte* from;
  std::uint64_t key;
  void* context;
};
struct Endpoint : fid_ep {
  const Domain* domain = nullptr;
  std::uint64_t address = 0;
  Addresses* addresses = nullptr;
  std::vector<Read> reads;
};
struct Queue : fid_cq {
  Endpoint* endpoint = nullptr;
  std::optional<fi_cq_err_entry> failed;
};

struct World {
  Setup setup;
  std::set<std::string> cut_off;
  std::set<std::string> silent;
  std::set<std::string> refusing_memory;
  std::set<std::string> refusing_endpoints;
  bool stalled = false;
  std::uint64_t last_number = 0;
  std::map<std::uint64_t, Region*> regions;
  std::map<std::uint64_t, Endpoint*> endpoints;
  Census census;
};

std::mutex mutex;  // NOLINT(*-non-const-global-variables): a C library's state.
World world;       // NOLINT(*-non-const-global-variables)

bool require(bool condition, const char* rule) {
  if (!condition) world.census.violations.emplace_back(rule);
  return condition;
}

template <class Object>
Object* as(void* handle) {
  return static_cast<Object*>(handle);
}

void on_close(const void* /*object*/) {}
void on_close(const Endpoint* endpoint) {
  world.endpoints.erase(endpoint->address);
}
void on_close(const Region* region) {
  world.regions.erase(region->key);
  for (const auto& [address, endpoint] : world.endpoints) {
    require(std::ranges::count(endpoint->reads, region, &Read::local) == 0,
            "a destination is deregistered during a read");
  }
}
void on_close(const Domain* domain) {
  const auto uses_it = [&](const auto& entry) { return entry.second->domain == domain; };
  require(std::ranges::none_of(world.regions, uses_it) &&
              std::ranges::none_of(world.endpoints, uses_it),
          "a domain is closed while it is in use");
}

int bind_to_endpoint(fid* endpoint, fid* other, std::uint64_t /*flags*/) {
  const std::lock_guard lock(mutex);
  if (other->fclass == FI_CLASS_CQ) as<Queue>(other)->endpoint = as<Endpoint>(endpoint);
  if (other->fclass == FI_CLASS_AV) as<Endpoint>(endpoint)->addresses = as<Addresses>(other);
  return 0;
}

template <class Object>
Object* make(std::size_t kind) {
  static fi_ops calls{
      .close =
          [](fid* handle) {
            const std::lock_guard lock(mutex);
            const std::unique_ptr<Object> object(as<Object>(handle));
            on_close(object.get());
            return 0;
          },
      .bind = bind_to_endpoint,
      .control = [](fid*, int command, void*) { return command == FI_ENABLE ? 0 : -FI_ENOSYS; }};
  auto* object = new Object{};
  object->fid = {.fclass = kind, .ops = &calls};
  return object;
}

/// Returns an error number, or 0.
int perform(const Endpoint& reader, const Read& read) {
  const auto owner = world.endpoints.find(read.peer);
  if (owner == world.endpoints.end()) return FI_ENOTCONN;
  const Domain* domain = owner->second->domain;
  if (world.cut_off.contains(domain->nic) || world.cut_off.contains(reader.domain->nic)) {
    return FI_EHOSTUNREACH;
  }
  const auto is_reader = [&](const auto& entry) { return entry.second == reader.address; };
  if (std::ranges::none_of(owner->second->addresses->peers, is_reader)) return FI_ENOTCONN;
  const auto found = world.regions.find(read.key);
  if (found == world.regions.end()) return FI_EINVAL;
  const Region& source = *found->second;
  if (!require(source.domain == domain && (source.access & FI_REMOTE_READ) != 0 &&
                   source.holds(read.from, read.length),
               "a key does not fit its read")) {
    return FI_EACCES;
  }
  std::vector<std::byte> bytes(read.length);
  if (!source.on_gpu) {
    std::memcpy(bytes.data(), read.from, read.length);
  } else if (!source.on_gpu->read(read.from - source.data, bytes.data(), read.length)) {
    return FI_EACCES;
  }
  if (!read.local->on_gpu) {
    std::memcpy(read.to, bytes.data(), read.length);
  } else if (!read.local->on_gpu->write(read.to - read.local->data, bytes.data(), read.length)) {
    return FI_EACCES;
  }
  if (read.length > kWord) {
    world.census.bytes_read[reader.domain->nic + '<' + domain->nic] += read.length;
  }
  return 0;
}

ssize_t poll_queue(fid_cq* handle, void* entries, std::size_t /*count*/) {
  const std::lock_guard lock(mutex);
  Queue& queue = *as<Queue>(handle);
  ++world.census.polls;
  if (queue.failed) return -FI_EAVAIL;
  std::vector<Read>& reads = queue.endpoint->reads;
  const auto last = std::find_if(reads.rbegin(), reads.rend(), [](const Read& read) {
    const auto owner = world.endpoints.find(read.peer);
    if (owner != world.endpoints.end() && world.silent.contains(owner->second->domain->nic)) {
      return false;
    }
    return !world.stalled || read.length <= kWord;
  });
  if (last == reads.rend()) return -FI_EAGAIN;
  const Read read = *last;
  reads.erase(std::next(last).base());
  if (const int error = perform(*queue.endpoint, read)) {
    queue.failed = {.op_context = read.context, .err = error};
    return -FI_EAVAIL;
  }
  as<fi_cq_entry>(entries)->op_context = read.context;
  return 1;
}

int open_queue(fid_domain* /*domain*/, fi_cq_attr* attributes, fid_cq** made, void* /*context*/) {
  static fi_ops_cq calls{.read = poll_queue,
                         .readerr = [](fid_cq* queue, fi_cq_err_entry* entry, std::uint64_t) {
                           *entry = as<Queue>(queue)->failed.value();
                           as<Queue>(queue)->failed.reset();
                           return ssize_t{1};
                         }};
  // As before libfabric 2.3.
  if (attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
  *made = make<Queue>(FI_CLASS_CQ);
  (*made)->ops = &calls;
  return 0;
}

int open_addresses(fid_domain* /*domain*/, fi_av_attr* /*attributes*/, fid_av** made,
                   void* /*context*/) {
  static fi_ops_av calls{
      .insert =
          [](fid_av* table, const void* address, std::size_t, fi_addr_t* handle, std::uint64_t,
             void*) {
            const std::lock_guard lock(mutex);
            *handle = ++world.last_number;
            std::memcpy(&as<Addresses>(table)->peers[*handle], address, sizeof(std::uint64_t));
            return 1;
          },
      .remove =
          [](fid_av* table, fi_addr_t* handle, std::size_t, std::uint64_t) {
            const std::lock_guard lock(mutex);
            require(as<Addresses>(table)->peers.erase(*handle) == 1, "an address is removed twice");
            return 0;
          }};
  *made = make<Addresses>(FI_CLASS_AV);
  (*made)->ops = &calls;
  return 0;
}

ssize_t post_read(fid_ep* handle, void* to, std::size_t length, void* descriptor, fi_addr_t peer,
                  std::uint64_t from, std::uint64_t key, void* context) {
  const std::lock_guard lock(mutex);
  Endpoint& endpoint = *as<Endpoint>(handle);
  if (endpoint.reads.size() == kQueueDepth) return -FI_EAGAIN;
  auto* local = as<Region>(descriptor);
  if (!require(local != nullptr && local->domain == endpoint.domain &&
                   (local->access & FI_READ) != 0 && local->holds(as<std::byte>(to), length),
               "a descriptor does not fit its read") ||
      !require(length <= world.setup.longest_read, "a read is too long") ||
      !require(endpoint.addresses->peers.contains(peer), "the peer is not inserted") ||
      !require(std::ranges::count(endpoint.reads, context, &Read::context) == 0,
               "a context is in use")) {
    return -FI_EINVAL;
  }
  std::memset(context, 0xff, sizeof(fi_context2));
  endpoint.reads.push_back({as<std::byte>(to), length, local, endpoint.addresses->peers.at(peer),
                            std::bit_cast<const std::byte*>(from), key, context});
  return 0;
}

int open_endpoint(fid_domain* domain, fi_info* /*info*/, fid_ep** made, void* /*context*/) {
  static fi_ops_ep options{
      .getopt =
          [](fid* endpoint, int, int name, void* value, std::size_t*) {
            if (name != libfabric::kOptionEmulatedRead) return -FI_ENOPROTOOPT;
            *as<bool>(value) = world.setup.emulates_reads ||
                               world.setup.emulating.contains(as<Endpoint>(endpoint)->domain->nic);
            return 0;
          },
      .setopt =
          [](fid*, int, int name, const void*, std::size_t) {
            if (name != libfabric::kOptionCudaPermitted) {
              return -FI_ENOPROTOOPT;
            }
            return world.setup.reaches_gpus ? 0 : -FI_EOPNOTSUPP;
          }};
  static fi_ops_cm naming{.getname = [](fid* endpoint, void* address, std::size_t* size) {
    *size = sizeof(std::uint64_t);
    std::memcpy(address, &as<Endpoint>(endpoint)->address, *size);
    return 0;
  }};
  static fi_ops_rma reading{.read = post_read};
  const std::lock_guard lock(mutex);
  if (world.refusing_endpoints.contains(as<Domain>(domain)->nic)) return -FI_EIO;
  auto* endpoint = make<Endpoint>(FI_CLASS_EP);
  endpoint->ops = &options;
  endpoint->cm = &naming;
  endpoint->rma = &reading;
  endpoint->domain = as<Domain>(domain);
  endpoint->address = ++world.last_number;
  *made = world.endpoints[endpoint->address] = endpoint;
  return 0;
}

int register_memory(fid* domain, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** made) {
  const std::lock_guard lock(mutex);
  require((attributes->access & FI_REMOTE_WRITE) == 0, "peers may write a region");
  if (world.refusing_memory.contains(as<Domain>(domain)->nic)) return -FI_EIO;
  std::unique_ptr<Region> region(make<Region>(FI_CLASS_MR));
  region->by_dmabuf = flags == libfabric::kRegisterDmabuf;
  if (region->by_dmabuf) {
    const auto& buffer = *reinterpret_cast<const libfabric::DmabufRange*>(attributes->mr_iov);
    region->data = as<std::byte>(buffer.base) + buffer.offset;
    region->size = buffer.length;
    region->on_gpu = cuda::control()->attach_dmabuf(buffer.fd, buffer.offset, buffer.length);
  } else {
    region->data = as<std::byte>(attributes->mr_iov->iov_base);
    region->size = attributes->mr_iov->iov_len;
    if (attributes->iface == FI_HMEM_CUDA) {
      region->on_gpu = cuda::control()->pin_with_peermem(region->data, region->size);
    }
  }
  if (attributes->iface == FI_HMEM_CUDA && !region->on_gpu) return -FI_EFAULT;
  region->domain = as<Domain>(domain);
  region->access = attributes->access;
  region->mem_desc = region.get();
  const std::uint64_t key = region->key = ++world.last_number;
  *made = world.regions[key] = region.release();
  return 0;
}

int open_domain(fid_fabric* /*fabric*/, fi_info* info, fid_domain** made, void* /*context*/) {
  static fi_ops_domain calls{
      .av_open = open_addresses, .cq_open = open_queue, .endpoint = open_endpoint};
  static fi_ops_mr memory{.regattr = register_memory};
  auto* domain = make<Domain>(FI_CLASS_DOMAIN);
  domain->ops = &calls;
  domain->mr = &memory;
  domain->nic = info->nic->device_attr->name;
  *made = domain;
  return 0;
}

/// An fi_info with all that it points to.
struct Description : fi_info {
  explicit Description(std::string nic_name = {}) : fi_info{}, name(std::move(nic_name)) {
    tx_attr = &tx;
    ep_attr = &ep;
    domain_attr = &domain;
    fabric_attr = &fabric;
    nic = &card;
    card.device_attr = &device;
    device.name = name.data();
    device.device_id = device_id.data();
    fabric.name = fabric_name.data();
  }

  std::string name;
  std::string device_id = world.setup.first_generation.contains(name) ? "0xefa0" : "0xefa1";
  std::string fabric_name =
      world.setup.emulates_reads || !world.setup.emulating.empty() ? "efa" : "efa-direct";
  fi_tx_attr tx{.size = 4 * kQueueDepth};
  fi_ep_attr ep{.max_msg_size = world.setup.longest_read};
  fi_domain_attr domain{.mr_mode = kModes};
  fi_fabric_attr fabric{};
  fid_nic card{};
  fi_device_attr device{};
};

}  // namespace

void install(const Setup& setup) {
  const std::lock_guard lock(mutex);
  world = {setup};
}

void cut_off(const std::set<std::string>& nics) {
  const std::lock_guard lock(mutex);
  world.cut_off = nics;
}

void silence(const std::set<std::string>& nics) {
  const std::lock_guard lock(mutex);
  world.silent = nics;
}

void refuse_memory(const std::set<std::string>& nics) {
  const std::lock_guard lock(mutex);
  world.refusing_memory = nics;
}

void refuse_endpoints(const std::set<std::string>& nics) {
  const std::lock_guard lock(mutex);
  world.refusing_endpoints = nics;
}

void stall(bool stalled) {
  const std::lock_guard lock(mutex);
  world.stalled = stalled;
}

Census census() {
  const std::lock_guard lock(mutex);
  Census counted = world.census;
  for (const auto& [address, endpoint] : world.endpoints) {
    ++counted.endpoints;
    if (endpoint->addresses != nullptr) {
      counted.addresses += static_cast<int>(endpoint->addresses->peers.size());
    }
    counted.reads_in_progress += static_cast<int>(endpoint->reads.size());
  }
  for (const auto& [key, region] : world.regions) {
    ++counted.registrations;
    counted.dmabufs += region->by_dmabuf ? 1 : 0;
  }
  return counted;
}

}  // namespace shardwire::test::efa

namespace efa = shardwire::test::efa;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
std::uint32_t fi_version() {
  return FI_VERSION(2, 2);
}

const char* fi_strerror(int number) {
  return ::strerrordesc_np(number);
}

fi_info* fi_dupinfo(const fi_info* info) {
  if (info == nullptr) return new efa::Description;
  auto* copy = new efa::Description(info->nic->device_attr->name);
  copy->caps = info->caps;
  copy->addr_format = info->addr_format;
  return copy;
}

void fi_freeinfo(fi_info* info) {
  while (info != nullptr) {
    const std::unique_ptr<efa::Description> entry(static_cast<efa::Description*>(info));
    std::free(entry->fabric.prov_name);  // NOLINT(*-no-malloc): the caller's, from strdup.
    info = entry->next;
  }
}

int fi_getinfo(std::uint32_t /*version*/, const char* /*node*/, const char* /*service*/,
               std::uint64_t /*flags*/, const fi_info* hints, fi_info** found) {
  if (hints == nullptr || std::strcmp(hints->fabric_attr->prov_name, "efa") != 0) {
    return -FI_ENODATA;
  }
  const int modes = efa::kModes | ((hints->caps & FI_HMEM) != 0 ? FI_MR_HMEM : 0);
  if ((hints->domain_attr->mr_mode & modes) != modes || (hints->mode & FI_CONTEXT2) == 0 ||
      hints->ep_attr->type != FI_EP_RDM || efa::world.setup.nics.empty()) {
    return -FI_ENODATA;
  }
  *found = nullptr;
  for (const std::string& nic : efa::world.setup.nics) {
    auto* entry = new efa::Description(nic);
    entry->caps = hints->caps;
    entry->addr_format = FI_ADDR_EFA;
    entry->next = *found;
    *found = entry;
  }
  return 0;
}

int fi_fabric(fi_fabric_attr* /*attributes*/, fid_fabric** made, void* /*context*/) {
  static fi_ops_fabric calls{.domain = efa::open_domain};
  *made = efa::make<fid_fabric>(FI_CLASS_FABRIC);
  (*made)->ops = &calls;
  return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
