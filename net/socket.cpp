#include "net/socket.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>

#include "net/close_on_fork.hpp"

namespace shardwire::net {
namespace {

/// Sending to a silent peer restarts the timeout, so noticing a lost host can take twice this,
/// which must stay under 30 s.
constexpr std::chrono::milliseconds kToleratedSilence{13'000};

struct alignas(cmsghdr) FileBuffer {
  std::array<char, CMSG_SPACE(kMaxFilesPerMessage * sizeof(int))> bytes;
};

void set_option(int socket, int level, int name, int value) {
  ::setsockopt(socket, level, name, &value, sizeof value);
}

}  // namespace

FileDescriptor open_socket(const SocketAddress& address) {
  return open_closed_on_fork([&] {
    return ::socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
}

FileDescriptor accept_socket(int listening) {
  return open_closed_on_fork(
      [&] { return ::accept4(listening, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

void tune_socket(int socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 7);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 2);
  tolerate_silence(socket, kToleratedSilence);
}

// This limits both the keepalive probes and the resending of data, which would take 15 minutes.
void tolerate_silence(int socket, std::chrono::milliseconds silence) {
  const auto limit = std::clamp(silence, kToleratedSilence, std::chrono::milliseconds(INT_MAX));
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(limit.count()));
}

ssize_t send_some(int socket, std::span<iovec> pieces, std::span<const FileDescriptor> files) {
  msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  FileBuffer control{};
  if (!files.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(files.size() * sizeof(int));
    auto* header = static_cast<cmsghdr*>(message.msg_control);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(files.size() * sizeof(int));
    for (std::size_t i = 0; i < files.size(); ++i) {
      const int fd = files[i].get();
      std::memcpy(CMSG_DATA(header) + (i * sizeof fd), &fd, sizeof fd);
    }
  }
  return ::sendmsg(socket, &message, MSG_NOSIGNAL);
}

ssize_t receive_some(int socket, std::span<std::uint8_t> buffer,
                     std::vector<FileDescriptor>* files) {
  if (files == nullptr) return ::recv(socket, buffer.data(), buffer.size(), 0);
  iovec piece{buffer.data(), buffer.size()};
  FileBuffer control{};
  msghdr message{.msg_iov = &piece,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  const ssize_t received = ::recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  if (received < 0) return received;
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
      files->emplace_back(fd);
    }
  }
  if ((message.msg_flags & MSG_CTRUNC) == 0) return received;
  errno = EMFILE;
  return -1;
}

pid_t peer_process(int socket) {
  ucred credentials{};
  socklen_t length = sizeof credentials;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &length) == 0 ? credentials.pid
                                                                                   : 0;
}

}  // namespace shardwire::net
