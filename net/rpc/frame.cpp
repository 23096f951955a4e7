#include "net/rpc/frame.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "net/socket.hpp"

namespace shardwire::net {

void SendQueue::push_frame(std::uint16_t verb, std::uint64_t call, Message message) {
  if (message.body.size() > kMaxMessageBytes) {
    fail(ErrorCode::LimitExceeded, "a message of {} exceeds the limit of {}; use smaller batches",
         format_bytes(message.body.size()), format_bytes(kMaxMessageBytes));
  }
  const FrameHeader header{.body_size = static_cast<std::uint32_t>(message.body.size()),
                           .verb = verb,
                           .call = call,
                           .payload_size = message.payload ? message.payload->size() : 0};
  entries_.push_back({.header = header, .message = std::move(message)});
}

void SendQueue::push_raw(Bytes bytes) {
  entries_.push_back({.message = {.body = std::move(bytes)}, .sent = sizeof(FrameHeader)});
}

void SendQueue::append(SendQueue&& other) {
  for (Entry& entry : std::exchange(other.entries_, {})) entries_.push_back(std::move(entry));
}

ssize_t SendQueue::send_head(int socket, Entry& entry) {
  Bytes& body = entry.message.body;
  const std::size_t of_header = std::min(entry.sent, sizeof(FrameHeader));
  const std::size_t of_body = entry.sent - of_header;
  std::array<iovec, 2> pieces = {
      iovec{reinterpret_cast<char*>(&entry.header) + of_header, sizeof(FrameHeader) - of_header},
      iovec{body.data() + of_body, body.size() - of_body}};
  const ssize_t sent = send_some(socket, pieces, entry.message.files);
  if (sent > 0) entry.message.files.clear();
  return sent;
}

int SendQueue::flush(int socket) {
  while (!entries_.empty()) {
    Entry& entry = entries_.front();
    if (entry.sent < sizeof(FrameHeader) + entry.message.body.size()) {
      const ssize_t sent = send_head(socket, entry);
      if (sent < 0) return errno;
      entry.sent += sent;
    } else if (entry.payload_sent < entry.header.payload_size) {
      const ssize_t sent = entry.message.payload->pump(socket);
      if (sent < 0) return errno;
      entry.payload_sent += sent;
    } else {
      entries_.pop_front();
    }
  }
  return 0;
}

}  // namespace shardwire::net
