#include <sys/resource.h>
#include <sys/utsname.h>

#include <algorithm>

#include "core/fail.hpp"
#include "core/printable.hpp"
#include "core/text.hpp"
#include "datapath/transports.hpp"
#include "gpu/devices.hpp"
#include "libfabric/libfabric.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/record.hpp"
#include "tools/cli/signals.hpp"
#include "tools/commands/commands.hpp"
#include "tools/commands/self_test.hpp"
#include "tools/doctor/advice.hpp"
#include "tools/synthetic/cluster.hpp"
#include "tools/synthetic/pattern.hpp"
#include "ucx/ucx.hpp"
#include "verbs/verbs.hpp"

namespace shardwire::tools {
namespace {

struct Finding {
  std::string transport;
  bool works = false;
  std::string detail;
  std::vector<std::string> ports;
};

/// Reads half of a tensor's columns over the one transport in `options`, and checks them.
Report trial_read(TransportOptions options, Device device = {}) {
  constexpr Seconds kTimeout{30};
  options.token = make_private_token();
  const Registry registry({.token = options.token});
  Volume volume(registry.address(), {.transport = options});
  Client client(registry.address(), {options, device.is_gpu() ? Method::Auto : Method::Direct});

  const Model model = uniform_model({16, 1024}, DType::Float32, 1);
  std::vector<Part> held = shard_model(model, layout::MeshLayout::parse("1:R"), 0);
  allocate_parts(held, std::bind_front(&Volume::empty, volume), device);
  fill_with_pattern(held);
  volume.put_batch(held, {.copy = false, .timeout = kTimeout});

  std::vector<Part> wanted = shard_model(model, layout::MeshLayout::parse("2:S(1)"), 1);
  allocate_parts(wanted, {}, device);
  Report report = client.get_batch(wanted, {.timeout = kTimeout});
  verify_pattern(wanted);
  return report;
}

Finding examine(const std::string& transport, const std::vector<std::string>& devices) {
  Finding finding{.transport = transport};
  try {
    if (transport == "verbs") finding.ports = verbs::describe_ports(devices);
    if (transport == "ucx") finding.ports = ucx::describe_library(devices);
    if (transport == "libfabric") finding.ports = libfabric::describe_library(devices);
    const Report report = trial_read({.transports = {transport}, .devices = devices});
    finding.works = true;
    finding.detail = fmt::format("read and verified {}", format_bytes(report.useful_bytes));
  } catch (const Error& error) {
    throw_if_stop_requested();
    finding.detail = error.what();
  }
  return finding;
}

void show(const Finding& finding, bool json) {
  if (json) {
    Record::of_type("transport")
        .add("transport", finding.transport)
        .add("works", finding.works)
        .add("detail", finding.detail)
        .add("ports", finding.ports)
        .print();
    return;
  }
  print(fmt::format("{:<8} {}: {}\n", finding.transport, finding.works ? "works" : "does not work",
                    printable(finding.detail)));
  for (const std::string& port : finding.ports) print(fmt::format("{:<8} {}\n", "", port));
}

/// The path of a verified read from a GPU's memory to the same GPU.
std::string try_gpu(const std::string& transport, Device device) {
  try {
    return trial_read({.transports = {transport}}, device).staging_bytes == 0
               ? "CUDA IPC and the copy kernel"
               : "staged through pinned host memory";
  } catch (const Error& error) {
    throw_if_stop_requested();
    return fmt::format("does not work: {}", error.what());
  }
}

/// Says why, if there are none.
std::vector<gpu::DeviceFacts> find_gpus(bool json) {
  try {
    return gpu::devices();
  } catch (const Error& error) {
    if (!json) print(fmt::format("{:<8} none: {}\n", "gpu", printable(error.what())));
    return {};
  }
}

/// How each transport would reach each GPU.
void show_gpus(const std::vector<gpu::DeviceFacts>& gpus, const std::vector<std::string>& devices,
               bool json) {
  for (const gpu::DeviceFacts& facts : gpus) {
    const std::string device = to_string(facts.device);
    bool direct = false;
    std::string path;
    try {
      path = verbs::describe_gpu_path(devices, facts.device);
      direct = true;
    } catch (const Error& error) {
      path = fmt::format("staged through pinned host memory: {}", error.what());
    }
    const std::string local = try_gpu("local", facts.device);
    const std::string tcp = try_gpu("tcp", facts.device);
    if (json) {
      Record::of_type("gpu")
          .add("gpu", device)
          .add("name", facts.name)
          .add("gpu_direct", direct)
          .add("verbs_path", path)
          .add("local_path", local)
          .add("tcp_path", tcp)
          .print();
    } else {
      print(fmt::format("{1:<8} {2}\n{0:<8} local: {3}\n{0:<8} verbs: {4}\n{0:<8} tcp: {5}\n", "",
                        device, facts.name, printable(local), printable(path), printable(tcp)));
    }
  }
}

void show_memlock(bool json) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0) fail_system("read the locked-memory limit");
  const bool unlimited = limit.rlim_cur == RLIM_INFINITY;
  if (json) {
    const auto bytes = unlimited ? std::nullopt : std::optional(limit.rlim_cur);
    Record::of_type("memlock").add("memlock_bytes", bytes).print();
  } else {
    print(fmt::format("memlock  {}\n", unlimited ? "unlimited" : format_bytes(limit.rlim_cur)));
  }
}

void show_advice(const Advice& advice, bool json) {
  if (json) {
    Record::of_type("advice")
        .add("cause", advice.cause)
        .add("checked", advice.checked)
        .add("problem", advice.problem)
        .add("where", advice.where)
        .add("remedy", advice.remedy)
        .print();
    return;
  }
  print(fmt::format("{1:<8} {2}\n{0:<8} where: {3}\n{0:<8} remedy: {4}\n", "",
                    advice.checked ? "problem" : "unknown", advice.problem,
                    printable(join(advice.where, ", ")), advice.remedy));
}

void show_host(const HostMap& host, bool json) {
  if (json) {
    host.print_records();
  } else {
    print(host.draw());
  }
  for (const Advice& advice : advise(host)) show_advice(advice, json);
}

void show_release(bool json) {
  utsname system{};
  if (::uname(&system) != 0) fail_system("name the system");
  const std::string kernel =
      fmt::format("{} {} {}", system.sysname, system.release, system.machine);
  if (json) {
    Record::of_type("release").add("release", SHARDWIRE_VERSION).add("system", kernel).print();
  } else {
    print(fmt::format("release  {} on {}\n", SHARDWIRE_VERSION, printable(kernel)));
  }
}

}  // namespace

void execute(const DoctorCommand& command) {
  if (command.self_test) show_release(command.json);
  std::vector<std::string> transports = command.transport.transports;
  const bool named = !transports.empty();
  if (!named) transports = datapath::automatic_transports(command.transport.devices);

  std::vector<std::string> testable;
  std::vector<std::string> broken;
  for (const std::string& transport : transports) {
    const Finding finding = examine(transport, command.transport.devices);
    show(finding, command.json);
    if (!finding.works) broken.push_back(transport);
    // With ports to try, the self-test shows which of them is at fault.
    if (finding.works || (transport == "verbs" && !finding.ports.empty()))
      testable.push_back(transport);
  }
  if (!named && !command.json) {
    if (std::ranges::count(transports, "libfabric") == 0) {
      print("libfabric not tried: without EFA it is loaded only when named\n");
    }
    print("ucx      not tried: it is loaded only when named, as in `doctor --transport ucx`\n");
  }
  show_memlock(command.json);
  const std::vector<gpu::DeviceFacts> gpus = find_gpus(command.json);
  show_gpus(gpus, command.transport.devices, command.json);
  show_host(HostMap::read(gpus, command.transport.devices), command.json);
  if (command.self_test) {
    if (const std::size_t failures =
            run_self_test(testable, command.transport.devices, command.json)) {
      fail(ErrorCode::System, "{} of the self-test failed", counted(failures, "read"));
    }
  }
  const bool devices_fail =
      !command.transport.devices.empty() &&
      std::ranges::count(broken, datapath::transport_for_devices(command.transport.devices)) > 0;
  if (devices_fail || (named ? !broken.empty() : broken.size() == transports.size())) {
    fail(ErrorCode::Unsupported, "not working here: {}", join(broken, ", "));
  }
}

}  // namespace shardwire::tools
