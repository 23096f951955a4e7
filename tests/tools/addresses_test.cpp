// Host names and IPv6 addresses, in every flag that takes an address.
#include <csignal>

#include <gmock/gmock.h>

#include "net/listening.hpp"
#include "shardwire/error.hpp"
#include "tests/tools/command.hpp"
#include "tests/tools/files.hpp"

namespace shardwire::test {
namespace {

/// Why `host` cannot be tried on loopback. Empty if it can.
std::string obstacle_to(const std::string& host) {
  try {
    const net::SocketAddress address = net::resolve({host}).front();
    if (!address.numeric().is_loopback()) return host + " is not on loopback";
    net::open_listening_socket(address);
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

/// Returns the registry's warnings.
std::string use_in_every_flag(const std::string& host) {
  const std::string any_port = net::HostPort{host}.text();
  const auto spelled = [&](Command& server) {
    return net::HostPort{host, net::HostPort::parse(server.ready_address()).port}.text();
  };
  const ScratchFolder folder;
  const FileTensors model = awkward_model();
  write_file(folder / "model.safetensors", encode_safetensors(model));
  Command registry({"registry", "--listen", any_port});
  const Arguments in_registry = {"--registry", spelled(registry)};
  Command volume(
      Arguments{"serve", folder.path(), "--name", "m", "--layout", "1:R", "--listen", any_port} +
      in_registry);
  volume.ready_address();
  const CommandResult got =
      run_command(Arguments{"get", "m", "--transport", "tcp", "-o", folder / "got"} + in_registry);
  EXPECT_EQ(got.status, 0) << got.err;
  EXPECT_TRUE(read_safetensors(folder / "got") == model);
  EXPECT_EQ(run_command(Arguments{"ls", "--json"} + in_registry).records().size(), model.size());

  Command listener({"bench", "--listen", any_port});
  const Fields measured = run_command({"bench", "--connect", spelled(listener), "--transport",
                                       "tcp", "--sizes", "4K", "--iterations", "1", "--json"})
                              .record();
  EXPECT_EQ(measured.at("useful_bytes"), "4096");
  registry.signal(SIGTERM);
  return registry.wait().err;
}

TEST(Addresses, MayBeIpv6) {
  if (const std::string why = obstacle_to("::1"); !why.empty()) GTEST_SKIP() << why;
  EXPECT_EQ(use_in_every_flag("::1"), "");
}

TEST(Addresses, MayBeNames) {
  EXPECT_EQ(use_in_every_flag("localhost"), "");
}

}  // namespace
}  // namespace shardwire::test
