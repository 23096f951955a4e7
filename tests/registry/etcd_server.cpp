#include "tests/registry/etcd_server.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "net/socket.hpp"
#include "tests/support/peer_process.hpp"

namespace shardwire::test {
namespace {

namespace etcd = registry::etcd;

/// Runs a shell command in `folder`, with its output in the file `log` there.
pid_t spawn_in(const std::filesystem::path& folder, const std::string& command) {
  const std::string script =
      fmt::format("cd '{}' && exec >>log 2>&1 && {}", folder.string(), command);
  const pid_t pid = ::fork();
  if (pid < 0) fail_system("fork");
  if (pid > 0) return pid;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::execl("/bin/sh", "sh", "-c", script.c_str(), nullptr);
  ::_exit(127);
}

std::string log_in(const std::filesystem::path& folder) {
  std::ostringstream text;
  text << std::ifstream(folder / "log").rdbuf();
  return text.str();
}

}  // namespace

EtcdCluster::EtcdCluster(std::size_t members, bool tls)
    : folder_(std::filesystem::temp_directory_path() / fmt::format("etcd-{:x}", random_id())),
      tls_(tls) {
  std::filesystem::create_directory(folder_);
  if (tls) make_certificates();
  std::vector<FileDescriptor> reserved;
  const auto reserve_port = [&] {
    const net::SocketAddress any = net::resolve({"127.0.0.1"}).front();
    const int socket = reserved.emplace_back(net::open_socket(any)).get();
    if (::bind(socket, any.get(), any.length) != 0) fail_system("find a free port");
    return net::SocketAddress::of_socket(socket).numeric().text();
  };
  while (size() < members) members_.push_back({reserve_port(), reserve_port()});
  reserved.clear();
  for (std::size_t member = 0; member < members; ++member) launch(member);
  for (std::size_t member = 0; member < members; ++member) await(member);
}

EtcdCluster::~EtcdCluster() {
  for (std::size_t member = 0; member < size(); ++member) kill(member);
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::string EtcdCluster::endpoint(std::size_t member) const {
  return members_.at(member).client;
}

std::string EtcdCluster::address() const {
  std::vector<std::string> endpoints;
  endpoints.reserve(size());
  for (const Member& member : members_) endpoints.push_back(member.client);
  return fmt::format("etcd{}://{}/job", tls_ ? "s" : "", join(endpoints, ","));
}

void EtcdCluster::make_certificates() const {
  const std::string make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
  const std::string leaf = make + " -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
  const std::string command = fmt::format(
      "{0} -subj /O=authority -keyout ca.key -out ca.pem && "
      "{1} -subj /O=server -keyout server.key -out server.pem -addext subjectAltName=IP:127.0.0.1 "
      "&& "
      "{1} -subj /O=client -keyout client.key -out client.pem",
      make, leaf);
  int status = 0;
  ::waitpid(spawn_in(folder_, command), &status, 0);
  if (status != 0) throw std::runtime_error("openssl failed: " + log_in(folder_));
}

void EtcdCluster::launch(std::size_t member) {
  std::vector<std::string> peers;
  peers.reserve(size());
  for (const Member& other : members_) {
    peers.push_back(fmt::format("m{}=http://{}", peers.size(), other.peer));
  }
  Member& self = members_.at(member);
  self.pid = spawn_in(
      folder_,
      fmt::format("exec etcd --name m{0} --data-dir m{0} --initial-cluster {1} "
                  "--listen-peer-urls http://{2} --initial-advertise-peer-urls http://{2} "
                  "--listen-client-urls {3}://{4} --advertise-client-urls {3}://{4} "
                  "--heartbeat-interval 20 --election-timeout {5} --bcrypt-cost 4 {6}",
                  member, join(peers, ","), self.peer, tls_ ? "https" : "http", self.client,
                  size() == 1 ? 100 : 500,
                  tls_ ? "--cert-file server.pem --key-file server.key --trusted-ca-file ca.pem "
                         "--client-cert-auth"
                       : ""));
}

void EtcdCluster::await(std::size_t member) const {
  const bool serves = eventually([&] {
    if (::waitpid(pid(member), nullptr, WNOHANG) != 0) {
      throw std::runtime_error("etcd, from the package etcd-server, ended: " + log_in(folder_));
    }
    try {
      gateway(member)->commit({.gets = {{etcd::Span::of_key("/")}}});
      return true;
    } catch (const Error& error) {
      return error.code() == ErrorCode::AuthFailed;
    }
  });
  if (!serves) throw std::runtime_error("etcd does not serve: " + log_in(folder_));
}

void EtcdCluster::start(std::size_t member) {
  launch(member);
  await(member);
}

void EtcdCluster::kill(std::size_t member) {
  if (const pid_t pid = std::exchange(members_.at(member).pid, 0); pid != 0) {
    ::kill(pid, SIGKILL);
    ::waitpid(pid, nullptr, 0);
  }
}

void EtcdCluster::erase_data(std::size_t member) const {
  std::filesystem::remove_all(folder_ / fmt::format("m{}", member));
}

etcd::Target EtcdCluster::route(std::size_t member) const {
  const etcd::Credentials files{folder_ / "ca.pem", folder_ / "client.pem", folder_ / "client.key"};
  return {net::HostPort::parse(endpoint(member)), tls_ ? make_tls_context(files) : nullptr,
          std::chrono::seconds(20), &poller_};
}

std::unique_ptr<etcd::Gateway> EtcdCluster::gateway(std::size_t member) const {
  return std::make_unique<etcd::Gateway>(route(member), etcd::Credentials{});
}

void EtcdCluster::require_login(const std::string& user, const std::string& password) const {
  etcd::Http http(route(0));
  const auto ask = [&](const std::string& path, const std::string& fields) {
    const auto response = http.post("/v3/auth/" + path, "", '{' + fields + '}');
    if (response.status != 200) throw std::runtime_error(path + ": " + response.body);
  };
  for (const std::string& name : {std::string("root"), user}) {
    ask("user/add", fmt::format(R"("name":"{}","password":"{}")", name, password));
    ask("role/add", fmt::format(R"("name":"{}")", name));
    ask("user/grant", fmt::format(R"("user":"{0}","role":"{0}")", name));
  }
  // From "/job/" up to "/job0", in base64.
  ask("role/grant",
      fmt::format(R"("name":"{}","perm":{})", user,
                  R"({"permType":"READWRITE","key":"L2pvYi8=","range_end":"L2pvYjA="})"));
  ask("enable", "");
}

}  // namespace shardwire::test
