#include <sys/wait.h>

#include <thread>

#include <gmock/gmock.h>

#include "net/listening.hpp"
#include "net/socket.hpp"

namespace shardwire::net {
namespace {

int count_sockets() {
  int count = 0;
  for (int fd = 0; fd < 256; ++fd) {
    SocketAddress address;
    if (::getsockname(fd, reinterpret_cast<sockaddr*>(&address.storage), &address.length) == 0) {
      ++count;
    }
  }
  return count;
}

template <class Run>
int in_a_child(Run run) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(run());
  int status = -1;
  ::waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST(AForkedChild, HasNoSocketEvenOfThoseBeingOpened) {
  const int before = count_sockets();
  const FileDescriptor listening = open_listening_socket(resolve({"127.0.0.1"}).front());
  const SocketAddress address = SocketAddress::of_socket(listening.get());
  const std::jthread opener([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      open_socket(address);
      std::this_thread::yield();
    }
  });
  const FileDescriptor dialled = open_socket(address);
  ASSERT_TRUE(::connect(dialled.get(), address.get(), address.length) == 0 || errno == EINPROGRESS);
  FileDescriptor accepted;
  while (!accepted) accepted = accept_socket(listening.get());

  for (int i = 0; i < 100; ++i) ASSERT_EQ(in_a_child(count_sockets), before);
  EXPECT_EQ(::send(dialled.get(), "x", 1, MSG_NOSIGNAL), 1) << "the parent's are unharmed";
}

TEST(AForkedChild, KeepsWhatIsNotTheLibrarys) {
  const int before = count_sockets();
  const SocketAddress address = resolve({"127.0.0.1"}).front();
  FileDescriptor inherited = open_socket(address);
  const int number = open_socket(address).get();
  const FileDescriptor same_number(::socket(AF_INET, SOCK_STREAM, 0));
  ASSERT_EQ(same_number.get(), number);
  EXPECT_EQ(in_a_child([&] {
              const FileDescriptor own = open_socket(address);
              inherited = {};
              return count_sockets();
            }),
            before + 2);
}

}  // namespace
}  // namespace shardwire::net
