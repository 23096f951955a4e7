#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "core/file_descriptor.hpp"
#include "net/address.hpp"

namespace shardwire::net {

/// What SCM_RIGHTS allows.
inline constexpr std::size_t kMaxFilesPerMessage = 253;

// A non-blocking stream socket that a forked child does not keep, or none, with errno set.
FileDescriptor open_socket(const SocketAddress& address);
FileDescriptor accept_socket(int listening);

/// No delay for small messages, and a bound on how long a vanished host goes unnoticed.
void tune_socket(int socket);
/// Raises that bound to `silence`, for a connection whose ends send heartbeats of their own.
void tolerate_silence(int socket, std::chrono::milliseconds silence);

// Like the system calls, these return -1 and set errno. Neither raises SIGPIPE.
ssize_t send_some(int socket, std::span<iovec> pieces, std::span<const FileDescriptor> files = {});
ssize_t receive_some(int socket, std::span<std::uint8_t> buffer,
                     std::vector<FileDescriptor>* files = nullptr);

/// The process at the other end of a Unix socket, or 0 if it is outside our pid namespace.
pid_t peer_process(int socket);

}  // namespace shardwire::net
