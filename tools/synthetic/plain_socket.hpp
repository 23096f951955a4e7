#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "core/concurrency/deadline.hpp"
#include "core/file_descriptor.hpp"
#include "net/address.hpp"
#include "net/auth/authenticator.hpp"

namespace shardwire::tools::bench {

/// A blocking TCP connection with none of the engine in it, but for the proof of the token.
class PlainSocket {
 public:
  /// Connects and proves the token.
  static PlainSocket dial(const std::string& address, const std::string& token,
                          const Deadline& deadline);
  /// `peer` names the other end in errors.
  PlainSocket(FileDescriptor socket, std::string peer);

  /// Comes first on an accepted connection.
  void demand_token(const std::string& token, const Deadline& deadline);

  void send(std::span<const std::byte> bytes, const Deadline& deadline);
  void receive(std::span<std::byte> bytes, const Deadline& deadline);
  void send_text(std::string_view text, const Deadline& deadline);
  std::string receive_text(const Deadline& deadline);

  /// The address by which the peer reached this host.
  [[nodiscard]] std::string local_host() const;

 private:
  void authenticate(net::Role role, const std::string& token, const Deadline& deadline);
  /// What a system call moved. Throws if the connection or the time has ended.
  [[nodiscard]] std::size_t moved(ssize_t result, const Deadline& deadline) const;

  FileDescriptor socket_;
  std::string peer_;
};

class PlainListener {
 public:
  explicit PlainListener(const net::HostPort& address);

  /// As others can dial it.
  [[nodiscard]] std::string address() const;
  /// Waits until a peer connects or the thread is interrupted.
  PlainSocket accept();

 private:
  FileDescriptor socket_;
};

/// For a wait that only an interrupt, `stop` or the peer ends.
Deadline no_deadline(std::stop_token stop = {});

}  // namespace shardwire::tools::bench
