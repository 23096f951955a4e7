#pragma once

#include <bit>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <unordered_map>

#include "core/concurrency/thread_pool.hpp"
#include "datapath/peers/data_path.hpp"
#include "endpoint/notification_queue.hpp"

namespace shardwire::endpoint {

namespace messages {
struct AssistedWriteT;
}

/// Closes an object along with another. Destroying it waits for a close that has begun.
using OnClose = std::stop_callback<std::function<void()>>;

/// A region as transfers see it. Closing the region waits until every copy of this is gone.
struct Window {
  std::shared_ptr<datapath::Region> memory;  ///< None if it is empty.
  std::int64_t offset = 0;
  std::int64_t size = 0;
  bool writable = false;
  std::stop_token closing;

  /// As `Descriptor::place`, for a region that is not empty.
  [[nodiscard]] std::pair<std::uint64_t, std::int64_t> place() const {
    return {0, std::bit_cast<std::int64_t>(memory->data() + offset)};
  }
  /// Throws unless a peer may read it, or `write` it.
  void check(bool write) const;
};

Error closed_region_error(bool partial);
/// For local memory that a transfer is about to use.
void refuse_stale(const datapath::Region& memory);

/// The owner's half of assisted writes: it checks them, fetches their bytes, and queues
/// notifications.
class WriteServer : Immovable {
 public:
  WriteServer(datapath::DataPath& data_path, std::int64_t notification_bytes, Clock::duration spin);

  /// Comes once the data path listens.
  void receive_messages();
  std::shared_ptr<net::Session> session();
  void admit(std::uint64_t id, Window window);
  void dismiss(std::uint64_t id);
  /// None if the region is closed.
  std::optional<Window> find_window(std::uint64_t id);
  NotificationQueue& notifications() { return notifications_; }
  /// Only once every region is closed.
  void close();

 private:
  class WriterSession;

  /// Returns the reply.
  Bytes receive(const messages::AssistedWriteT& request, const std::stop_source& stop);
  Report fetch(const messages::AssistedWriteT& request, std::stop_source stop);
  Window writable_window(std::uint64_t id);
  void take_message(std::string_view message);

  datapath::DataPath& data_path_;
  NotificationQueue notifications_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Window> windows_;
  std::vector<Hold> receiving_;
  /// Not the threads that post, or two endpoints that write to each other could wait in a cycle.
  ThreadPool fetchers_{"shardwire-write", 64};
};

}  // namespace shardwire::endpoint
