#pragma once

#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "core/bytes.hpp"
#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"

namespace shardwire::net {

/// Precedes a message's body, which its payload follows.
struct FrameHeader {
  std::uint32_t body_size = 0;
  std::uint16_t verb = 0;
  std::uint16_t reserved = 0;
  std::uint64_t call = 0;  ///< Pairs a reply with its request. 0 if no reply is wanted.
  std::int64_t payload_size = 0;
};

/// Bulk data that goes straight between a socket and where it belongs.
class Payload : Immovable {
 public:
  virtual ~Payload() = default;
  [[nodiscard]] virtual std::int64_t size() const = 0;
  /// Sends or receives some of the bytes that remain. Returns what the system call did.
  virtual ssize_t pump(int socket) = 0;
};

struct Message {
  Bytes body;
  std::vector<FileDescriptor> files;  ///< On a Unix socket only.
  std::shared_ptr<Payload> payload;
};

/// What waits to be written to a non-blocking socket.
class SendQueue {
 public:
  void push_frame(std::uint16_t verb, std::uint64_t call, Message message);
  /// Bytes with no header, for the opening exchange.
  void push_raw(Bytes bytes);
  void append(SendQueue&& other);
  /// Writes what the socket takes. Returns 0 once all is written, else errno.
  int flush(int socket);

 private:
  struct Entry {
    FrameHeader header;
    Message message;
    std::size_t sent = 0;  ///< Of the header and the body.
    std::int64_t payload_sent = 0;
  };

  static ssize_t send_head(int socket, Entry& entry);

  std::deque<Entry> entries_;
};

}  // namespace shardwire::net
