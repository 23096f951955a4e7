#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/bytes.hpp"
#include "core/concurrency/deadline.hpp"
#include "core/metrics/meters.hpp"
#include "shardwire/error.hpp"

namespace shardwire::net {
struct Network;
}

namespace shardwire::registry {

/// Who writes a durable record again when the directory has lost its contents.
enum class Keeper : std::uint8_t { Writer, Nobody, WriterAndReaders };

struct Record {
  std::string key;
  Bytes value;
  bool durable = false;  ///< Otherwise it ends with its writer.
  Keeper keeper = Keeper::Writer;
  /// When it was written. A write that sets this restores a durable record: the record keeps this
  /// revision, and gives way to a newer one.
  std::uint64_t revision = 0;
  /// Durable records that its writer writes again whenever it has to write this one again.
  std::shared_ptr<const std::vector<Record>> needs;
};

/// On etcd a longer value lies in pieces, which only its writer can erase.
inline constexpr std::size_t kLongestDurableValue = 32 << 10;

/// All keys that start with `key`, or that key alone.
struct Range {
  std::string key;
  bool prefix = true;
  /// As a condition: the newest revision that the range must have, 0 for an empty one. As a read:
  /// only records written after it are returned.
  std::uint64_t revision = 0;
  std::uint64_t known_count = 0;  ///< A read that waits returns if the count differs.
  bool count_only = false;
};

/// If the conditions hold, the erases and then the writes happen as one. The reads come last.
/// On etcd, more than 128 changes or 1 MiB of them happen in several steps.
struct Transaction {
  std::vector<Range> conditions;
  std::vector<Range> erases;
  std::vector<Record> writes;
  std::vector<Range> reads;
  std::uint64_t epoch = 0;  ///< Where the reads' revisions came from. In another, they count as 0.
  Clock::duration wait{};   ///< How long to hold the reply while no range read has changed.
  /// Whether `transact` waits for a registry that cannot be reached. It may then take effect twice.
  bool patient = true;

  // For the directory's own use:
  bool urgent = false;  ///< Served even while a restarted registry waits for its writers.
  std::optional<std::weak_ptr<const void>> caller;  ///< Expires when the reply is no longer wanted.
};

struct RangeResult {
  std::vector<Record> records;  ///< In key order.
  std::uint64_t count = 0;      ///< Of all records in the range.
  std::uint64_t revision = 0;   ///< The newest in the range.
};

struct Result {
  bool committed = false;
  std::uint64_t revision = 0;  ///< Rises with every change, across restarts too.
  std::uint64_t epoch = 0;     ///< Changes when the directory has lost its contents.
  std::vector<RangeResult> ranges;
};

/// An ordered map that processes share. It gives records no meaning, so it can be any store with
/// sessions and watches. What a process wrote is written again if it gets lost.
class Directory : Immovable {
 public:
  using Handler = std::function<void(std::optional<Error>, Result)>;

  virtual ~Directory() = default;

  /// Transactions take effect in the order of these calls. A `handler` must not call the directory.
  /// While the registry cannot be reached this fails, but unconditional writes and erases are
  /// repeated once it can.
  virtual void submit(Transaction transaction, Handler handler) = 0;
  /// The local address by which the directory is reached.
  virtual std::string local_host() = 0;
  [[nodiscard]] virtual std::string address() const = 0;
  [[nodiscard]] virtual std::uint64_t requests() const = 0;
  /// Takes this process's records away.
  virtual void close() = 0;
  /// Why the registry cannot be reached at present, if so.
  [[nodiscard]] virtual std::optional<Error> trouble() const = 0;
  /// Keeps reading `key` until `unfollow`, so that this process can restore it: see `Keeper`.
  virtual void follow(const std::string& key) = 0;
  virtual void unfollow(const std::string& key) = 0;
  /// `handler` gets the keys of this process's records that `forbid_return` has ended. Without a
  /// handler none is ended, which spares most processes from reading the tombstones.
  virtual void when_forbidden(std::function<void(const std::vector<std::string>&)> handler) = 0;
  /// Makes this process a holder (tombstones.hpp) of its records under `prefix`. `contact` tells a
  /// deleter how to reach it. Only the first call counts.
  virtual void become_holder(const std::string& prefix, Bytes contact) = 0;

  Result transact(Transaction transaction, const Deadline& deadline);
  /// Submits changes that nobody waits for.
  void post(Transaction transaction) { submit(std::move(transaction), nullptr); }
  /// Returns when `reads` would no longer give `seen`, or a while has passed, or at the deadline.
  void await_change(std::vector<Range> reads, const Result& seen, const Deadline& deadline);
  /// One call in `period`, by chance, erases all but the `count` records under `prefix` that were
  /// written last.
  void prune(const std::string& prefix, std::size_t count, std::uint64_t period,
             const Deadline& deadline);
  void read_out(MetricList& list) const;

 private:
  CallMeter transactions_;
};

/// Whether a transaction failed only because the registry is unreachable or slow.
inline bool is_outage(const Error& error) {
  return error.code() == ErrorCode::PeerLost || error.code() == ErrorCode::Timeout;
}

/// Refuses an address that is neither HOST:PORT nor etcd[s]://HOST:PORT[,HOST:PORT][/PREFIX].
void check_address(std::string_view address);

/// Connects, so that a wrong address or token shows at once.
std::shared_ptr<Directory> open_directory(const std::string& address, const net::Network& network);

}  // namespace shardwire::registry
