#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <infiniband/verbs.h>

/// Controls a stand-in for libibverbs that is as strict as a ConnectX NIC. A program that links
/// `verbs_double` has it loaded under the real library's name, so the product's dlopen finds it.
/// Its fabric joins the devices of one process, and a thread of its own carries out the requests.
namespace shardwire::test::nic {

using Gid = std::array<std::uint8_t, 16>;

struct GidSpec {
  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;
  Gid gid{};
};

struct PortSpec {
  ibv_port_state state = IBV_PORT_ACTIVE;
  std::uint8_t link_layer = IBV_LINK_LAYER_ETHERNET;
  int network = 0;  ///< Ports reach each other only within one.
  std::uint16_t lid = 0;
  bool needs_global_route = false;
  std::map<int, GidSpec> gids;
  ibv_mtu mtu = IBV_MTU_4096;
  std::uint32_t max_message = 1U << 30U;
};

/// Where a NIC or a GPU is plugged in.
struct Place {
  int host = 0;
  int socket = 0;
  int pcie_switch = 0;  ///< Unique in its host.
};

struct DeviceSpec {
  std::string name;
  std::uint32_t vendor = 0x02c9;
  std::uint64_t max_region = UINT64_MAX;
  int queue_depth = 32768;
  int scatter_entries = 30;
  int reads_issued = 16;
  int reads_served = 16;
  // With the memory of the CUDA double:
  bool takes_dmabuf = true;
  bool reads_gpus = true;   ///< Otherwise it gets zeros, and reports no error.
  bool writes_gpus = true;  ///< Otherwise the bytes are lost, and it reports no error.
  /// Otherwise it cannot register a GPU behind another switch, as NVIDIA's driver has it on some
  /// chipsets.
  bool reaches_far_gpus = true;
  Place place;
  std::vector<PortSpec> ports;
};

/// One port at 10.0.NETWORK.HOST, with the GID table that mlx5 makes.
DeviceSpec roce_device(std::string name, std::uint8_t host, std::uint8_t network = 0);
DeviceSpec infiniband_device(std::string name, std::uint16_t lid, std::uint8_t subnet = 0);

/// Replaces the devices, none of which may be open, and resets all else. Until it is called, there
/// is one RoCE device, mlx5_0. `gpus` places those of the CUDA double, by their numbers.
void install(const std::vector<DeviceSpec>& devices, const std::vector<Place>& gpus = {});

enum class Pace : std::uint8_t {
  Running,
  Stalled,     ///< No request is answered, but a queue pair in the error state is flushed.
  OnlyProbes,  ///< As Stalled, but a queue pair's first request is answered if it is one word.
  Frozen,      ///< Nothing completes at all.
  Null,        ///< Requests succeed as they are posted, unchecked and without moving a byte.
               ///< Meanwhile no object may be made or destroyed.
};

struct Behaviour {
  Pace pace = Pace::Running;
  std::chrono::microseconds read_time{0};
  /// Until a READ that reaches nobody fails.
  std::chrono::milliseconds retry_time{10};
  /// If not zero, looking up a RoCE address on another network fails after this long.
  std::chrono::milliseconds route_timeout{0};
  bool obeys_memlock = false;  ///< Registrations count against RLIMIT_MEMLOCK.
  bool corrupts_reads = false;
  std::string lossy_device;  ///< Its READs are lost once, and sent again after the ACK timeout.
};
void behave(const Behaviour& behaviour);

enum class Call : std::uint8_t {
  OpenDevice,
  RegisterMemory,
  CreateCompletionQueue,
  CreateQueuePair,
  ModifyQueuePair,
  DestroyQueuePair,
  PostRequest,  ///< Each work request of a chain counts.
  PollCompletions,
};
/// Lets `successes` such calls pass, and fails the `failures` after them with errno `number`.
void inject(Call call, int successes, int number, int failures = 1);

/// Moves a device's ports, which stay active. Alone on a network, a port is silent.
void set_network(const std::string& device, int network);
void set_port_state(const std::string& device, ibv_port_state state);
/// Raises IBV_EVENT_DEVICE_FATAL. The device completes nothing from then on.
void kill_device(const std::string& device);

struct Registration {
  const void* data = nullptr;
  std::uint64_t size = 0;
  std::uint64_t address = 0;
  unsigned access = 0;
  bool dmabuf = false;
  std::string device;
  bool on_gpu = false;
};

/// The bytes that NICs have moved to or from memory at one end, by the way that they took. Host
/// memory is on socket 0. Single words, which are probes and generations, are left out, and so are
/// the trials that a NIC runs with itself.
struct Crossings {
  std::uint64_t all = 0;
  std::uint64_t root_complex = 0;  ///< To a GPU behind another switch, or to host memory.
  std::uint64_t sockets = 0;
  std::uint64_t host_memory = 0;

  bool operator==(const Crossings&) const = default;
};

struct Census {
  std::vector<std::string> violations;  ///< Calls that hardware would punish.
  int objects = 0;                      ///< Of every kind, not yet destroyed.
  int queue_pairs = 0;
  int lone_queue_pairs = 0;  ///< Whose other end does not exist.
  int busy_queue_pairs = 0;  ///< With unfinished requests other than a probe.
  std::vector<Registration> registrations;
  std::map<Call, int> calls;
  int unanswered = 0;       ///< Queue pairs whose first request had nobody to answer it.
  int most_unanswered = 0;  ///< Of those, waiting at one time.
  int failed_lookups = 0;   ///< Of routes.
  std::uint64_t posts = 0;  ///< Calls of ibv_post_send.
  std::uint64_t requests = 0;
  std::uint64_t signalled = 0;
  std::uint64_t unfinished = 0;  ///< Requests that may still write.
  std::uint64_t polls = 0;
  std::map<std::string, std::uint64_t> bytes_read;  ///< By the device that asked.
  std::map<std::string, std::uint64_t> bytes_written;
  std::map<std::string, std::uint64_t> bytes_served;  ///< By the device that answered.
  Crossings at_readers;
  Crossings at_owners;
  int most_route_lookups = 0;  ///< At one time.
  ibv_ah_attr last_route{};    ///< Of the queue pair connected last.
  int last_ack_timeout = 0;
  int last_retries = 0;
};
Census census();

}  // namespace shardwire::test::nic
