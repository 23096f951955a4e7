#include <stdexcept>
#include <utility>

#include "tests/verbs/double/model.hpp"

namespace shardwire::test::nic {
namespace {

int count_objects(const Model& nic) {
  return static_cast<int>(nic.contexts.size() + nic.domains.size() + nic.addresses.size() +
                          nic.channels.size() + nic.completion_queues.size() + nic.regions.size() +
                          nic.queue_pairs.size());
}

Device& find_device(const std::string& name) {
  for (Device& device : model().devices) {
    if (device.spec.name == name) return device;
  }
  throw std::invalid_argument("the verbs double has no device " + name);
}

}  // namespace

Model::Model() {
  load({roce_device("mlx5_0", 1)});
  engine = std::thread([this] { run_engine(*this); });
}

Model::~Model() {
  {
    const std::lock_guard lock(mutex);
    stopping = true;
  }
  changed.notify_all();
  engine.join();
}

int Model::violate(const std::string& rule, int number) {
  census.violations.push_back(rule);
  return number;
}

int Model::fault(Call call) {
  ++census.calls[call];
  Fault& planned = faults[call];
  if (planned.failures == 0 || planned.successes-- > 0) return 0;
  --planned.failures;
  return planned.number;
}

void Model::load(const std::vector<DeviceSpec>& specs) {
  devices.clear();
  for (const DeviceSpec& spec : specs) {
    Device& device = devices.emplace_back();
    device.spec = spec;
    device.transport_type = IBV_TRANSPORT_IB;
    spec.name.copy(device.name, sizeof device.name - 1);
  }
}

Model& model() {
  static Model instance;
  return instance;
}

DeviceSpec roce_device(std::string name, std::uint8_t host, std::uint8_t network) {
  const Gid link_local{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, network, host};
  const Gid mapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10, 0, network, host};
  const PortSpec port{.network = network,
                      .gids = {{0, {IBV_GID_TYPE_ROCE_V1, link_local}},
                               {1, {IBV_GID_TYPE_ROCE_V2, link_local}},
                               {4, {IBV_GID_TYPE_ROCE_V1, mapped}},
                               {5, {IBV_GID_TYPE_ROCE_V2, mapped}}}};
  return {.name = std::move(name), .ports = {port}};
}

DeviceSpec infiniband_device(std::string name, std::uint16_t lid, std::uint8_t subnet) {
  Gid gid{0xfe, 0x80, 0, 0, 0, 0, 0, subnet};
  gid[14] = lid / 256;
  gid[15] = lid % 256;
  const PortSpec port{
      .link_layer = IBV_LINK_LAYER_INFINIBAND, .lid = lid, .gids = {{0, {IBV_GID_TYPE_IB, gid}}}};
  return {.name = std::move(name), .ports = {port}};
}

void install(const std::vector<DeviceSpec>& devices, const std::vector<Place>& gpus) {
  const Locked nic;
  if (count_objects(model()) > 0) throw std::logic_error("verbs objects are still alive");
  nic->load(devices);
  nic->gpus = gpus;
  nic->behaviour = {};
  nic->faults.clear();
  nic->census = {};
}

void behave(const Behaviour& behaviour) {
  const Locked nic;
  nic->behaviour = behaviour;
  for (Context& context : nic->contexts) {
    const std::lock_guard lock(context.null_mutex);
    context.is_null = behaviour.pace == Pace::Null;
  }
  nic->changed.notify_all();
}

void inject(Call call, int successes, int number, int failures) {
  const Locked nic;
  nic->faults[call] = {.successes = successes, .number = number, .failures = failures};
}

void set_network(const std::string& device, int network) {
  const Locked nic;
  for (PortSpec& port : find_device(device).spec.ports) port.network = network;
  nic->changed.notify_all();
}

void set_port_state(const std::string& device, ibv_port_state state) {
  const Locked nic;
  for (PortSpec& port : find_device(device).spec.ports) port.state = state;
  const auto type = state == IBV_PORT_ACTIVE ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
  for (Context& context : nic->contexts) {
    if (device_of(&context).spec.name != device) continue;
    raise_event(&context, {.element = {.port_num = 1}, .event_type = type});
  }
}

void kill_device(const std::string& device) {
  const Locked nic;
  find_device(device).dead = true;
  for (Context& context : nic->contexts) {
    if (device_of(&context).spec.name != device) continue;
    raise_event(&context, {.event_type = IBV_EVENT_DEVICE_FATAL});
  }
}

Census census() {
  const Locked nic;
  Census result = nic->census;
  result.objects = count_objects(model());
  result.queue_pairs = static_cast<int>(nic->queue_pairs.size());
  for (const auto& [number, pair] : nic->queue_pairs) {
    result.unfinished += pair.requests.size();
    result.lone_queue_pairs += nic->queue_pairs.contains(pair.settings.dest_qp_num) ? 0 : 1;
    result.busy_queue_pairs += pair.requests.empty() || is_probing(pair) ? 0 : 1;
  }
  for (const auto& [handle, region] : nic->regions) {
    result.registrations.push_back({region.addr, region.length, region.address, region.access,
                                    region.dmabuf, device_of(region.context).spec.name,
                                    region.on_gpu != nullptr});
  }
  return result;
}

}  // namespace shardwire::test::nic
