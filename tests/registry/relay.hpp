#pragma once

#include <atomic>
#include <string>
#include <thread>

#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"
#include "net/address.hpp"

namespace shardwire::test {

/// Passes TCP connections on to a server on loopback. It counts their bytes, and injects faults.
class Relay : Immovable {
 public:
  explicit Relay(const std::string& server);
  ~Relay();

  [[nodiscard]] std::string address() const;
  [[nodiscard]] std::uint64_t bytes_to_server() const { return to_server_; }
  [[nodiscard]] std::uint64_t bytes_from_server() const { return from_server_; }

  /// While cut, nothing passes and neither end is told, as in a partition.
  void cut(bool is_cut) { cut_ = is_cut; }
  /// Closes the client's end in place of the `count`th answer from now. The server is not told.
  void lose_answer(int count) { answers_until_loss_ = count; }
  /// From now on the server's end is closed with it, as by a reset.
  void tell_server_of_losses() { tells_server_ = true; }

 private:
  void run();
  bool forward(int from, int to, bool is_answer);

  net::SocketAddress server_;
  FileDescriptor listener_;
  std::atomic<bool> cut_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<bool> tells_server_ = false;
  std::atomic<int> answers_until_loss_ = 0;
  std::atomic<std::uint64_t> to_server_ = 0;
  std::atomic<std::uint64_t> from_server_ = 0;
  std::thread thread_;
};

}  // namespace shardwire::test
