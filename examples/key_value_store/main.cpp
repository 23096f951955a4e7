// A key-value store in two processes. Its own socket carries requests and descriptors, and
// shardwire carries the values: the client writes them into the server's memory, and reads them.
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <shardwire/shardwire.hpp>
#include <sstream>
#include <string>

namespace sw = shardwire;

namespace {

void send_packet(int socket, const std::string& packet) {
  if (::send(socket, packet.data(), packet.size(), MSG_NOSIGNAL) < 0) {
    throw std::runtime_error("cannot send");
  }
}

/// Empty once the other end has gone.
std::string receive_packet(int socket) {
  std::array<char, 4096> buffer{};
  const ssize_t size = ::recv(socket, buffer.data(), buffer.size(), 0);
  return {buffer.data(), size > 0 ? static_cast<std::size_t>(size) : 0};
}

/// Answers "put KEY SIZE" and "get KEY" with a descriptor, or with "-" for an unknown key.
void serve(int socket) {
  struct Upload {
    std::shared_ptr<std::string> value;
    sw::Region region;
  };
  sw::Endpoint endpoint;
  std::map<std::string, Upload> uploads;
  std::map<std::string, sw::Region> values;
  for (std::string request; !(request = receive_packet(socket)).empty();) {
    // A notification comes after its data, so its value is whole, and can be made read-only.
    for (const sw::Notification& uploaded : endpoint.notifications()) {
      auto& [value, writable] = uploads.at(uploaded.message);
      writable.close();
      values.insert_or_assign(
          uploaded.message,
          endpoint.register_memory(value->c_str(), std::ssize(*value), {.owner = value}));
      uploads.erase(uploaded.message);
    }
    std::string verb;
    std::string key;
    std::int64_t size = 0;
    std::istringstream(request) >> verb >> key >> size;
    if (verb == "put") {
      const auto value = std::make_shared<std::string>(size, '\0');
      const sw::Region region =
          endpoint.register_memory(value->data(), size, {.writable = true, .owner = value});
      uploads.insert_or_assign(key, Upload{value, region});
      send_packet(socket, region.descriptor());
    } else {
      send_packet(socket, values.contains(key) ? values.at(key).descriptor() : "-");
    }
  }
}

class Store {
 public:
  explicit Store(int socket) : socket_(socket) {}

  void put(const std::string& key, const std::string& value) {
    send_packet(socket_, "put " + key + " " + std::to_string(value.size()));
    const sw::RemoteRegion remote = endpoint_.import_region(receive_packet(socket_));
    const sw::Region local = endpoint_.register_memory(value.data(), std::ssize(value));
    endpoint_.prepare_write(local, remote, {{.run_length = local.size()}}).run({.notify = key});
  }

  std::optional<std::string> get(const std::string& key) {
    send_packet(socket_, "get " + key);
    const std::string descriptor = receive_packet(socket_);
    if (descriptor == "-") return {};
    const sw::RemoteRegion remote = endpoint_.import_region(descriptor);
    std::string value(remote.size(), '\0');
    sw::Region local = endpoint_.register_memory(value.data(), remote.size());
    endpoint_.prepare_read(local, remote, {{.run_length = local.size()}}).run();
    local.close();
    return value;
  }

 private:
  int socket_;
  sw::Endpoint endpoint_;
};

bool use(Store store) {
  const std::string large(5'000'000, 'x');
  store.put("greeting", "hello");
  store.put("large", large);
  store.put("greeting", "hello again");
  std::cout << "greeting = " << store.get("greeting").value_or("nothing") << '\n';
  return store.get("greeting") == "hello again" && store.get("large") == large &&
         !store.get("absent");
}

}  // namespace

int main() try {
  std::array<int, 2> sockets{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) != 0) return 1;
  const pid_t server = ::fork();
  if (server < 0) return 1;
  ::close(sockets[server == 0 ? 0 : 1]);
  if (server == 0) {
    serve(sockets[1]);
    return 0;
  }
  const bool correct = use(Store(sockets[0]));
  ::close(sockets[0]);
  int status = 0;
  ::waitpid(server, &status, 0);
  return correct && status == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
