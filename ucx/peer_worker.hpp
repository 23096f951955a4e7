#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <unordered_set>

#include "core/hold.hpp"
#include "layout/run_cursor.hpp"
#include "ucx/stream_server.hpp"

namespace shardwire::ucx {

/// An owner's region, as one PeerWorker has unpacked it.
struct Key {
  ucp_rkey_h handle = nullptr;
  std::uint64_t address = 0;
  bool on_gpu = false;
  std::byte* mapped = nullptr;  ///< Set if UCX has mapped the region into this process.
};

class PeerMemory final : public transport::RemoteMemory {
 public:
  /// Dropping `unpacked` destroys the key.
  PeerMemory(const transport::RegionDescription& region, bool writable, const Key& key,
             Hold unpacked)
      : RemoteMemory(region.id, region.size, model_of(key.mapped != nullptr, writable)),
        key_(key),
        for_gpus_(model_of(false, writable)),
        unpacked_(std::move(unpacked)) {}

  [[nodiscard]] const Key& key() const { return key_; }
  const transport::LinkModel& model_into(Device device, const Deadline& /*deadline*/) override {
    return device.is_gpu() ? for_gpus_ : model();
  }

 private:
  static transport::LinkModel model_of(bool mapped, bool writable) {
    transport::LinkModel model = mapped ? transport::kMappedLink : transport::kUcxLink;
    model.writable = writable;
    return model;
  }

  Key key_;
  transport::LinkModel for_gpus_;
  Hold unpacked_;
};

/// A job, and how far it has come.
struct ActiveJob {
  transport::JobId id = 0;
  transport::Job job;
  std::size_t segment = 0;
  std::optional<layout::RunCursor> cursor;  ///< Into that segment, once it is begun.
  ucp_mem_h local = nullptr;
  int outstanding = 0;
  bool flushed = false;
  std::deque<StreamRequest> stream_requests;
  std::byte flush_answer{};
  std::uint64_t operations = 0;
  std::optional<Error> error;  ///< Once it is set, nothing more is posted.
  Clock::time_point drain_by = Clock::time_point::max();
  class PeerWorker* peer = nullptr;
};

/// A worker with an endpoint to one owner, used by one thread. Once it is destroyed, UCX touches no
/// memory for its jobs.
class PeerWorker : Immovable {
 public:
  explicit PeerWorker(std::shared_ptr<Context> context);
  ~PeerWorker();

  Worker& worker() { return worker_; }
  [[nodiscard]] ucs_status_t status() const { return worker_.status(); }
  void connect(const Bytes& owner_address);

  /// Adds the handle and the mapping to `key`.
  Key unpack(const Bytes& packed_key, Key key);
  void forget(const Key& key);

  /// Posts as much of `work` as there is room for. Returns true once it has ended. Until then, or
  /// until this worker is destroyed, `work` must stay where it is.
  bool advance(ActiveJob& work);

 private:
  void post_next(ActiveJob& work);
  void post_on_stream(ActiveJob& work, const StreamRequest& request, std::byte* here,
                      Device device);
  [[nodiscard]] static ucp_request_param_t tracked(ActiveJob& work, Device device = {});
  static void on_done(void* request, ucs_status_t status, void* work);
  void count_pending(ActiveJob& work, ucs_status_ptr_t request);

  std::shared_ptr<Context> context_;
  Worker worker_;
  bool uses_stream_ = false;
  int outstanding_ = 0;
  std::unordered_set<ucp_rkey_h> keys_;
};

}  // namespace shardwire::ucx
