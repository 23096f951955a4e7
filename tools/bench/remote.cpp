#include "tools/bench/remote.hpp"

#include "core/fail.hpp"
#include "core/log.hpp"
#include "net/auth/token.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/record.hpp"
#include "tools/cli/retry.hpp"
#include "tools/cli/signals.hpp"
#include "tools/synthetic/codec.hpp"

namespace shardwire::tools::bench {
namespace {

/// The listener's first words, which tell it from a registry or a volume.
constexpr std::string_view kListenerGreeting = "shardwire bench";
constexpr Seconds kGreetingLimit{10};

void serve_case(PlainSocket& socket, const BenchCommand& command, const std::string& token) {
  socket.demand_token(token, no_deadline());
  socket.send_text(kListenerGreeting, Deadline(kGreetingLimit));
  const std::string request = socket.receive_text(Deadline(kDefaultTimeout));
  std::optional<SyntheticCluster> cluster;
  try {
    auto job = decode<SyntheticVolumeJob>(request);
    if (job.transport.transports.empty()) job.transport.transports = command.transport.transports;
    if (job.transport.devices.empty()) job.transport.devices = command.transport.devices;
    cluster.emplace(job, RegistryOptions{net::HostPort{socket.local_host()}.text(), token});
  } catch (const Error& error) {
    socket.send_text(error.what(), Deadline(kDefaultTimeout));
    throw;
  }
  socket.send_text(kSyntheticVolumeReady, Deadline(kDefaultTimeout));
  socket.send_text(encode(cluster->facts()), Deadline(kDefaultTimeout));
  try {
    socket.receive_text(no_deadline());
  } catch (const Error& error) {
    log(LogLevel::Info, fmt::format("a case is over: {}", error.what()));
  }
}

}  // namespace

void listen_for_cases(const BenchCommand& command) {
  const std::string token = net::resolve_token("");
  PlainListener listener(net::HostPort::parse(command.listen));
  if (command.json) {
    Record().add("address", listener.address()).print();
  } else {
    print(fmt::format("bench ready at {}\n", listener.address()));
  }
  while (!stop_requested()) {
    std::optional<PlainSocket> socket;
    try {
      socket = listener.accept();
      serve_case(*socket, command, token);
    } catch (const Error& error) {
      if (stop_requested()) return;
      if (!socket) throw;
      log(LogLevel::Warning, error.what());
    }
  }
}

RemoteCluster::RemoteCluster(const std::string& address, const std::string& token,
                             const SyntheticVolumeJob& job, std::optional<Seconds> timeout)
    : socket_(retry_until_present(
          timeout, [&] { return PlainSocket::dial(address, token, Deadline(kDefaultTimeout)); })) {
  const Deadline deadline(kDefaultTimeout);
  try {
    if (socket_.receive_text(deadline.within(kGreetingLimit)) != kListenerGreeting) {
      fail(ErrorCode::Unsupported, "{} is something else", address);
    }
  } catch (const Error& error) {
    throw in_context("expected `shardwire bench --listen`", error);
  }
  socket_.send_text(encode(job), deadline);
  const std::string answer = socket_.receive_text(deadline);
  if (answer != kSyntheticVolumeReady) fail(ErrorCode::PeerLost, "{}: {}", address, answer);
  facts_ = decode<ClusterFacts>(socket_.receive_text(deadline));
  if (std::ssize(facts_.volumes) != job.layout.world_size()) {
    fail(ErrorCode::PeerLost, "{} started {}, not {}", address,
         counted(facts_.volumes.size(), "volume"), job.layout.world_size());
  }
}

}  // namespace shardwire::tools::bench
