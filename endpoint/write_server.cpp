#include "endpoint/write_server.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <utility>

#include "datapath/memory/generation.hpp"
#include "datapath/transfer/transfer.hpp"
#include "endpoint/assisted_write.hpp"
#include "endpoint/descriptor.hpp"
#include "endpoint/stream/protocol.hpp"
#include "layout/copies.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::endpoint {
namespace {

constexpr std::size_t kMaxDeliveriesPerWriter = 1024;

}  // namespace

Error closed_region_error(bool partial) {
  return {ErrorCode::VersionRevoked,
          "the region was closed, so its descriptor is stale; get a new one from its owner",
          partial};
}

void refuse_stale(const datapath::Region& memory) {
  if (!memory.is_stale()) return;
  invalid(
      "the memory of a local region has been freed or remapped; close a region before freeing it");
}

void Window::check(bool write) const {
  if (write && !writable) invalid("the region is read-only; register it as writable");
  if (memory && memory->is_stale()) {
    fail(ErrorCode::VersionRevoked, "the region's memory has been freed or remapped");
  }
}

class WriteServer::WriterSession final : public net::Session {
 public:
  explicit WriterSession(WriteServer& write_server) : server_(write_server) {}
  ~WriterSession() override {
    for (const auto& [number, weak] : writes_) {
      if (const auto write = weak.lock()) write->stop.request_stop();
    }
  }

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override {
    if (verb == wire::Verb::AssistedWrite) {
      start(net::decode<messages::AssistedWriteT>(body), responder);
    } else if (verb == wire::Verb::CancelWrite) {
      const auto known = writes_.find(net::decode<messages::CancelWriteT>(body).number);
      if (known == writes_.end()) return;
      if (const auto write = known->second.lock()) cancel(*write);
    } else {
      refuse(verb);
    }
  }

 private:
  /// Whoever takes it answers the writer: a thread that fetches, or a cancel that comes first.
  struct PendingWrite {
    explicit PendingWrite(net::Responder to) : responder(std::move(to)) {}

    net::Responder responder;
    std::stop_source stop;
    std::atomic<bool> taken = false;
  };

  static void cancel(PendingWrite& write) {
    write.stop.request_stop();
    if (write.taken.exchange(true)) return;
    write.responder.send({encode_outcome({}, Error(ErrorCode::Cancelled, "it was cancelled"))});
  }

  void start(messages::AssistedWriteT request, const net::Responder& responder) {
    if (request.sources.empty()) {
      responder.send({server_.receive(request, {})});
      return;
    }
    std::erase_if(writes_, [](const auto& entry) { return entry.second.expired(); });
    if (writes_.size() == kMaxDeliveriesPerWriter) {
      fail(ErrorCode::LimitExceeded, "one peer may have {} writes in progress", writes_.size());
    }
    const auto write = std::make_shared<PendingWrite>(responder);
    if (!writes_.emplace(request.number, write).second) invalid("a write was sent twice");
    const bool taken =
        server_.fetchers_.submit([&write_server = server_, request = std::move(request), write] {
          if (write->taken.exchange(true)) return;
          write->responder.send({write_server.receive(request, write->stop)});
        });
    if (!taken) throw closed_region_error(false);
  }

  WriteServer& server_;
  std::map<std::uint64_t, std::weak_ptr<PendingWrite>> writes_;  ///< By number.
};

WriteServer::WriteServer(datapath::DataPath& data_path, std::int64_t notification_bytes,
                         Clock::duration spin)
    : data_path_(data_path), notifications_(notification_bytes, spin, [&data_path] {
        for (const auto& transport : data_path.transports()->preferred_first)
          transport->poll_messages();
      }) {}

void WriteServer::receive_messages() {
  for (const auto& transport : data_path_.transports()->preferred_first) {
    auto hold = transport->receive_messages([this](auto message) { take_message(message); });
    if (hold) receiving_.push_back(*std::move(hold));
  }
  if (receiving_.empty()) return;
  notifications_.publish_room(data_path_.volume_memory().allocate(datapath::kGenerationBytes));
}

void WriteServer::take_message(std::string_view message) {
  MessageHeader header;
  if (message.size() < sizeof header) return;
  std::memcpy(&header, message.data(), sizeof header);
  message.remove_prefix(sizeof header);
  if (header.sender_bytes > message.size()) return;
  {
    // The NIC may have used the pages that were there before, so the data is not in the region.
    const std::lock_guard lock(mutex_);
    const auto named = windows_.find(header.region);
    if (named != windows_.end() && named->second.memory && named->second.memory->is_stale()) return;
  }
  notifications_.push_unchecked({std::string(message.substr(0, header.sender_bytes)),
                                 std::string(message.substr(header.sender_bytes))});
}

void WriteServer::close() {
  receiving_.clear();
  notifications_.publish_room({});
  fetchers_.close();
}

std::shared_ptr<net::Session> WriteServer::session() {
  return std::make_shared<WriterSession>(*this);
}

void WriteServer::admit(std::uint64_t id, Window window) {
  const std::lock_guard lock(mutex_);
  windows_.emplace(id, std::move(window));
}

void WriteServer::dismiss(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  windows_.erase(id);
}

std::optional<Window> WriteServer::find_window(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto known = windows_.find(id);
  return known != windows_.end() ? std::optional(known->second) : std::nullopt;
}

Window WriteServer::writable_window(std::uint64_t id) {
  std::optional<Window> window = find_window(id);
  if (!window) throw closed_region_error(false);
  window->check(true);
  return *std::move(window);
}

Bytes WriteServer::receive(const messages::AssistedWriteT& request, const std::stop_source& stop) {
  Report report;
  try {
    if (!request.sources.empty()) report = fetch(request, stop);
    if (request.notifies) notifications_.push({request.sender_address, request.notification});
    return encode_outcome(report);
  } catch (...) {
    const Error error = current_error();
    const bool partial = error.partial() || report.useful_bytes > 0;
    return encode_outcome({}, Error(error.code(), error.what(), partial));
  }
}

Report WriteServer::fetch(const messages::AssistedWriteT& request, std::stop_source stop) {
  if (request.method > static_cast<int>(Method::Pack)) invalid("a write has an unknown method");
  const Deadline deadline(Seconds(request.timeout_seconds), stop.get_token());
  std::map<std::uint64_t, Window> windows;
  std::deque<OnClose> on_close;
  std::vector<datapath::ReadItem> items;
  for (WriteItem& item : items_of(request)) {
    if (!windows.contains(item.destination)) {
      const auto added = windows.emplace(item.destination, writable_window(item.destination));
      on_close.emplace_back(added.first->second.closing, [&stop] { stop.request_stop(); });
    }
    const Window& window = windows.at(item.destination);
    layout::check_bounds(item.copy, layout::Side::Destination, window.size);
    // Loops that go nowhere could keep a thread, and so the region, busy for ever.
    if (layout::total_bytes(item.copy) > window.size) invalid("a write exceeds its region");
    StridedCopy copy = layout::simplify(std::move(item.copy));
    if (copy.run_length == 0) continue;
    copy.destination_offset += window.offset;
    items.push_back({item.source, window.memory, std::move(copy)});
  }
  try {
    deadline.check("before the write began");
    datapath::PeerBatch batch(
        data_path_, endpoint_address(request.sender, request.sender_address, request.sender_host),
        std::move(items), static_cast<Method>(request.method));
    return datapath::transfer(data_path_, std::array{&batch}, deadline);
  } catch (const Error& error) {
    const auto closed = [](const auto& entry) { return entry.second.closing.stop_requested(); };
    if (std::ranges::any_of(windows, closed)) throw closed_region_error(error.partial());
    throw in_context("fetching the bytes of a write", error);
  }
}

}  // namespace shardwire::endpoint
