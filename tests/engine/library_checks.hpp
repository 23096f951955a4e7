#pragma once

#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <csignal>
#include <ctime>
#include <fstream>
#include <thread>

#include <gmock/gmock.h>

#include "core/mapping.hpp"
#include "core/text.hpp"
#include "net/address.hpp"
#include "tests/engine/transport_fixture.hpp"

// What is asked of each transport that drives another project's library.
namespace shardwire::test {

inline void read_once(Volume& volume, Client& client) {
  volume.put(source_part("w", {64, 64}), {.copy = false});
  const Part part = poisoned_part("w", {64, 64});
  client.get(part);
  if (!holds(part, 1)) throw std::runtime_error("the bytes are wrong");
}

inline bool is_loaded(const std::string& library) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(library) != std::string::npos) return true;
  }
  return false;
}

/// The signal handlers, the environment, and the code of two calls that a library might patch.
inline auto host_state() {
  std::vector<void*> handlers;
  for (int number = 1; number < SIGSYS; ++number) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    handlers.push_back(reinterpret_cast<void*>(action.sa_handler));
  }
  std::vector<std::string> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  void* libc = ::dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
  const auto code = [&](const char* name) {
    return std::string(static_cast<const char*>(::dlsym(libc, name)), 16);
  };
  return std::tuple(handlers, environment, code("mmap"), code("munmap"));
}

/// Reads without the library and then with it, and says what that did to this process.
inline std::string effect_of_loading(const std::string& library, const TransportOptions& owner,
                                     const TransportOptions& reader) {
  const Registry registry;
  Volume automatic(registry.address());
  Client client(registry.address());
  read_once(automatic, client);
  if (is_loaded(library)) return "loaded unasked";
  const auto before = host_state();
  Volume named(registry.address(), {owner});
  client = Client(registry.address(), {reader});
  read_once(named, client);
  if (!is_loaded(library)) return "never loaded";
  return host_state() == before ? "left the host alone" : "changed the host";
}

inline std::vector<std::string> listening_hosts() {
  std::vector<std::string> hosts;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t length = sizeof listens;
    if (::getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 && listens != 0) {
      hosts.push_back(net::SocketAddress::of_socket(fd).numeric().host);
    }
  }
  return hosts;
}

inline void expect_sleep_when_idle(const TransportOptions& owner_options,
                                   const TransportOptions& reader_options) {
  const Registry registry;
  Volume volume(registry.address(), {owner_options});
  Client client(registry.address(), {reader_options});
  read_once(volume, client);
  // Even a thread that naps for milliseconds at a time would be switched in a hundred times.
  EXPECT_TRUE(eventually([] {
    rusage before{};
    rusage after{};
    const std::clock_t start = std::clock();
    ::getrusage(RUSAGE_SELF, &before);
    std::this_thread::sleep_for(Seconds(0.5));
    ::getrusage(RUSAGE_SELF, &after);
    return std::clock() - start < CLOCKS_PER_SEC / 200 &&
           (rdma_is_promised() || after.ru_nvcsw - before.ru_nvcsw < 5);
  }));
  read_once(volume, client);
}

inline void expect_a_frozen_reader_to_be_shut_out(const TransportOptions& owner_options,
                                                  const TransportOptions& reader_options) {
  const Registry registry;
  Volume volume(registry.address(), {.transport = owner_options, .patience = Seconds(0.1)});
  // More than the reader's window, so that it freezes with requests queued and more to come.
  Part part{"w", {.dtype = DType::Int32, .shape = {12288, 1024}}};
  auto pages = Mapping::anonymous(part.tensor.num_bytes());
  const std::weak_ptr<Mapping> mapped = pages;
  part.tensor.data = pages->data();
  part.tensor.owner = std::move(pages);
  volume.put(std::exchange(part, {}), {.copy = false});

  PeerProcess reader(registry.address(), reader_options.transports.at(0),
                     join(reader_options.devices, ""));
  reader.run("freeze_in_next_read");
  reader.send("get w 12288 1024 1:R 0 1");
  reader.await_frozen();
  Client(registry.address()).delete_key("w");
  ASSERT_TRUE(eventually([&] { return mapped.expired(); }));

  // Serving any of those requests now would crash this process.
  reader.thaw();
  EXPECT_THAT(reader.answer(), ::testing::ContainsRegex("^(KeyNotFound|VersionRevoked|PeerLost)"));
  volume.put(source_part("next", {64, 64}), {.copy = false});
  EXPECT_EQ(reader.ask("get next 64 64 1:R 0 1"), "direct");
}

inline void expect_an_owner_to_survive_its_readers(const TransportOptions& owner_options,
                                                   const TransportOptions& reader_options) {
  const Registry registry;
  PeerProcess owner(registry.address(), owner_options.transports.at(0),
                    join(owner_options.devices, ""));
  owner.run("share w 3072 1024 1:R 0 caller 30 -");
  owner.run("update 1 1");
  for (int round = 0; round < (rdma_is_promised() ? 1 : 4); ++round) {
    // The owner wakes to requests whose sender has gone.
    Client client(registry.address(), {reader_options, Method::Direct});
    const Part part = poisoned_part("w", {3072, 1024});
    Subscription subscription = client.subscribe("model", {part});
    subscription.pull();
    int votes = 0;
    const auto freeze_once_leased = [&](const std::vector<std::int64_t>& vote) {
      if (++votes == 2) owner.freeze();
      return vote;
    };
    try {
      subscription.pull({.group = freeze_once_leased, .read = {Seconds(0.5)}});
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::Timeout) << error.what();
    }
    owner.thaw();
    poison(part);
    subscription.pull();
    EXPECT_TRUE(holds(part, 1));
  }
}

}  // namespace shardwire::test
