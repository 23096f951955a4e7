#pragma once

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"
#include "tests/gpu/double/control.hpp"
#include "tests/verbs/double/nic.hpp"

namespace shardwire::test::nic {

using Clock = std::chrono::steady_clock;

struct Device : ibv_device {
  DeviceSpec spec;
  bool dead = false;
};

/// Events, and a descriptor that is readable while there are any.
template <class Event>
struct EventQueue {
  FileDescriptor readable;
  std::deque<Event> events;
};

struct Context : ibv_context {
  EventQueue<ibv_async_event> queue;
  /// At Pace::Null its queues are under this lock alone, since real devices share none.
  std::mutex null_mutex;
  std::atomic<bool> is_null = false;
};

struct CompletionQueue;
struct CompletionChannel : ibv_comp_channel {
  EventQueue<CompletionQueue*> queue;
};

struct CompletionQueue : ibv_cq {
  struct Entry {
    ibv_wc completion;
    std::uint64_t position;  ///< Polling it frees the send slots up to here.
  };
  std::deque<Entry> entries;
  bool armed = false;
  bool overrun = false;
  int unacknowledged = 0;
};

struct Region : ibv_mr {
  std::uint64_t address = 0;
  unsigned access = 0;
  bool dmabuf = false;
  std::unique_ptr<cuda::NicPages> on_gpu;
};

struct Request {
  std::uint64_t id = 0;
  std::uint64_t position = 0;
  bool signalled = false;
  bool write = false;
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  std::vector<ibv_sge> entries;
  bool sends = false;  ///< It is a SEND, which like a WRITE only reads local memory.
};

/// An acknowledged WRITE that is still on the responder's bus.
struct PostedWrite {
  std::uint32_t handle = 0;
  std::uint64_t offset = 0;
  std::vector<std::byte> bytes;
};

struct QueuePair : ibv_qp {
  ibv_qp_cap capacity{};
  ibv_qp_attr settings{};
  std::deque<Request> requests;
  std::deque<Request> receives;
  std::vector<PostedWrite> posted_writes;  ///< Each lands when its region is next read from here.
  std::uint64_t posted = 0;
  std::uint64_t freed = 0;
  Clock::time_point busy_since;  ///< When the oldest request became so, or the flush began.
  bool lands_late = false;       ///< The oldest request still writes while it is flushed.
  int unacknowledged = 0;
};

struct Fault {
  int successes = 0;
  int number = 0;
  int failures = 0;
};

/// All state, under one lock.
struct Model : Immovable {
  Model();
  ~Model();

  /// Records a violation, and returns `number`.
  int violate(const std::string& rule, int number = EINVAL);
  /// The errno that was injected for this call, or 0.
  int fault(Call call);
  void load(const std::vector<DeviceSpec>& specs);

  std::mutex mutex;
  std::condition_variable changed;
  bool stopping = false;
  Behaviour behaviour;
  std::map<Call, Fault> faults;
  Census census;
  int route_lookups = 0;
  std::uint32_t next_number = 1;

  std::vector<Place> gpus;
  std::list<Device> devices;
  std::list<Context> contexts;
  std::list<ibv_pd> domains;
  std::list<ibv_ah> addresses;
  std::list<CompletionChannel> channels;
  std::list<CompletionQueue> completion_queues;
  std::map<std::uint32_t, Region> regions;  ///< By handle.
  std::map<std::uint32_t, QueuePair> queue_pairs;
  std::thread engine;
};

Model& model();

/// The model, locked for as long as this lives.
struct Locked {
  Locked() : lock(model().mutex) {}
  /// For posting and polling. If `is_null`, only that context's queues may be touched.
  explicit Locked(ibv_context* context) {
    auto& own = *static_cast<Context*>(context);
    do {
      lock = {};
      is_null = own.is_null;
      lock = std::unique_lock(is_null ? own.null_mutex : model().mutex);
    } while (is_null != own.is_null);
  }

  Model* operator->() const { return &model(); }
  std::unique_lock<std::mutex> lock;
  bool is_null = false;
};

/// For calls that report failure as null and errno.
inline std::nullptr_t refuse(int number) {
  errno = number;
  return nullptr;
}

template <class Item, class Base>
void erase_object(std::list<Item>& list, const Base* object) {
  list.remove_if([&](const Item& item) { return &item == object; });
}

inline Device& device_of(const ibv_context* context) {
  return *static_cast<Device*>(context->device);
}

/// A region's keys differ, so that using one for the other fails.
inline constexpr std::uint32_t kRemoteKeyBit = 1U << 31U;

// Unless they are driver entry points, these expect the lock to be held.
/// Of the GPU that holds it. One that has not been placed is next to the NIC.
Place place_of_gpu(const Region& region);
FileDescriptor make_event_descriptor();
void raise_event(ibv_context* context, const ibv_async_event& event);
void discard_events(const QueuePair& pair);
void complete(QueuePair& pair, const Request& request, ibv_wc_status status);
void complete_receive(QueuePair& pair, const Request& buffer, std::uint32_t length);
int post_receive(ibv_qp* qp, ibv_recv_wr* chain, ibv_recv_wr** refused);
int poll_completions(ibv_cq* cq, int most, ibv_wc* completions);
int request_notification(ibv_cq* cq, int solicited_only);
int post_send(ibv_qp* qp, ibv_send_wr* chain, ibv_send_wr** refused);
void enter_error_state(QueuePair& pair);
/// Checks an address vector and looks its destination up, unlocking while that takes time.
int resolve_route(Locked& nic, const Device& device, const ibv_ah_attr& route);
/// The port that packets sent by `route` arrive at, or null.
const PortSpec* destination(const Device& device, const ibv_ah_attr& route);
/// Whether the oldest request is the pair's first, and reads one word.
bool is_probing(const QueuePair& pair);
/// The queue pair that would answer `pair` now, or null.
QueuePair* find_responder(const QueuePair& pair);
void run_engine(Model& nic);

}  // namespace shardwire::test::nic
