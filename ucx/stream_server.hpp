#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "ucx/worker.hpp"

namespace shardwire::ucx {

/// Over TCP, UCX emulates gets and puts in the owner, which aborts if the reader goes away during
/// the answer. So there they are sent as these requests on a UCP stream instead.
struct StreamRequest {
  enum class Kind : std::uint32_t {
    Get,    ///< The owner sends the bytes.
    Put,    ///< The bytes follow.
    Flush,  ///< The owner sends one byte.
  };

  Kind kind = Kind::Flush;
  std::uint32_t on_gpu = 0;
  std::uint64_t address = 0;
  std::uint64_t length = 0;
};

/// The owner's end of a channel, whose thread serves StreamRequests and UCX's emulated gets and
/// puts. Once it is destroyed, that reader's requests touch no memory here.
class StreamServer : Immovable {
 public:
  StreamServer(const std::shared_ptr<Context>& context, const Bytes& reader_address);
  ~StreamServer();

  [[nodiscard]] const Bytes& address() const { return address_; }

 private:
  Bytes address_;
  ReadableFlag wakeup_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace shardwire::ucx
