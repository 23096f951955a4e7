#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>

#include "endpoint/write_server.hpp"

namespace shardwire::endpoint {

/// The owner's half of the queues that have a stream. Each gets a thread, which checks its posts
/// and copies their bytes.
class QueueServer : Immovable {
 public:
  QueueServer(datapath::DataPath& data_path, WriteServer& write_server, Clock::duration spin)
      : data_path_(data_path), write_server_(write_server), spin_(spin) {}

  /// For a connection to the endpoint's port. It passes other requests to the write server.
  std::shared_ptr<net::Session> session(const std::shared_ptr<net::Connection>& connection);
  void close();

 private:
  static constexpr int kMaxQueues = 4096;
  class Opening;

  std::string socket_name();
  void open(const Bytes& body, net::Connection& connection, bool shared,
            const net::Responder& responder);

  datapath::DataPath& data_path_;
  WriteServer& write_server_;
  Clock::duration spin_;
  std::stop_source closing_;
  std::atomic<int> queues_ = 0;

  std::mutex mutex_;
  std::string socket_name_;
  std::shared_ptr<net::Listener> listener_;  ///< Started for the first queue in shared memory.
  ThreadPool threads_{"shardwire-serve", kMaxQueues};
};

}  // namespace shardwire::endpoint
