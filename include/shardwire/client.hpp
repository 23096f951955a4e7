#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwire/export.h"
#include "shardwire/handle.hpp"
#include "shardwire/metrics.hpp"
#include "shardwire/options.hpp"
#include "shardwire/report.hpp"
#include "shardwire/survey.hpp"
#include "shardwire/tensor.hpp"
#include "shardwire/volume.hpp"

namespace shardwire {

namespace engine {
class ClientCore;
class Subscriber;
}  // namespace engine

/// How a `Client` reaches volumes, and when it gives one up for a replica.
struct ClientOptions {
  TransportOptions transport{};
  Method method = Method::Auto;
  /// How long a source may be silent before a replica takes over. One with no replica is waited
  /// for.
  Seconds failover_after{5};
  /// Where subscriptions that reshare are served, as in `VolumeOptions`.
  std::string listen{};
};

/// For one get, fetch or pull.
struct ReadOptions {
  Seconds timeout = kDefaultTimeout;
  /// Called on the reading thread with the useful bytes so far, and their total.
  std::function<void(std::uint64_t, std::uint64_t)> progress{};
  CudaStreams streams{};  ///< Those that still use the destinations.
  /// Compares what has landed with digests from its owners, and throws VerifyFailed if they differ.
  bool verify = false;
};

/// One entry of a `fetch`.
struct Request {
  std::string key{};
  AnySlice slice{};
  std::optional<TensorView> out{};      ///< Without it, a new tensor is made.
  std::optional<Shape> global_shape{};  ///< If given, the source must have it.
  Device device{};                      ///< Of a new tensor.
};

/// What a `fetch` has read for one `Request`, and the version that it came from.
struct Value {
  TensorView tensor;  ///< For bytes, a 1-D tensor of UInt8.
  ValueKind kind = ValueKind::Tensor;
  std::uint64_t version = 0;
};

/// The result of a `fetch`, with one report for all its requests.
struct Fetched {
  std::vector<Value> values;  ///< In the order of the requests.
  Report report;
};

/// A blocking collective: takes this rank's numbers and returns those of all ranks, joined.
using AllGather = std::function<std::vector<std::int64_t>(const std::vector<std::int64_t>&)>;

/// Returns the numbers of all ranks once the collective has ended. It may be dropped before that.
using PendingAllGather = std::function<std::optional<std::vector<std::int64_t>>()>;
/// Starts that collective, and does not wait.
using AsyncAllGather = std::function<PendingAllGather(const std::vector<std::int64_t>&)>;

/// Which version a pull or stage takes, and which other ranks must take the same.
struct PullOptions {
  std::optional<std::uint64_t> min_version{};  ///< With neither, the newest complete version.
  std::optional<std::uint64_t> version{};      ///< Exactly this one.
  /// Makes every rank that it reaches take the same version, and succeed or fail together.
  AllGather group{};
  /// With a timeout of 0, a pull reads a version that is ready and waits for no other.
  ReadOptions read{};
  /// Waits for a version that the destinations do not hold: a higher one, or any of a new run.
  bool newer = false;
  /// In place of `group`. With this one, the timeout and `cancel` also end a wait for other ranks.
  AsyncAllGather async_group{};
  /// Reads every byte, even those that the destinations hold already.
  bool whole = false;
};

/// Where `stage` keeps its copy of the destinations.
enum class StageMemory : std::uint8_t {
  Device = 0,  ///< Each part on the device of its destination.
  Host = 1,
  Pinned = 2,  ///< On the host, where a GPU reads it directly.
};

/// The dtype and shape of a key's whole tensor, however it is sharded.
struct KeyType {
  DType dtype = DType::UInt8;
  Shape shape{};

  bool operator==(const KeyType&) const = default;
};
/// A run's keys, without the share's name.
using KeyTypes = std::map<std::string, KeyType>;
/// Takes a group of staged parts. Their tensors are in host memory, and valid only during the call.
using StagedLoader = std::function<void(const std::vector<Part>&)>;

/// How a subscription matches its destinations to the published keys, and what it calls in a pull.
struct SubscribeOptions {
  /// False leaves a destination with no source untouched, and lists it in the report. At least one
  /// must have a source.
  bool strict = true;
  /// Reads from other subscriptions that reshare, and serves them in turn, for as long as the
  /// destinations stay as they were pulled.
  bool reshare = false;
  /// How long those wait for readers of the version that they end.
  Seconds patience = kDefaultPatience;
  std::function<bool()> parts_changed{};  ///< As in `ShareOptions`.
  /// Called once a pull's version is ready, which may be long after the provider was, and in
  /// `commit`. It may throw.
  std::function<void()> before_write{};
  /// Lets a destination be of another floating type than its key, FP8 apart.
  bool cast = false;
  /// Called on the pulling thread for each group of `Part::staged`, while the next is in flight.
  StagedLoader load{};
  /// Caps the buffer for casts and staged parts. By default that is the client's `staging_bytes`,
  /// or twice the largest staged part if that is more.
  std::optional<std::int64_t> staging_bytes{};
  /// Called in a pull if the published keys are others than before, and followed by a call of the
  /// provider, which until then may return no parts.
  std::function<void(const KeyTypes&)> on_keys{};
  /// Called with the keys that are published and not read, in every pull that has agreed on a
  /// version, before it writes. So all ranks of a group call it, or none. `stage` leaves it to
  /// `commit`. It may throw.
  std::function<void(const std::vector<std::string>&)> on_agreed{};
};

/// Destinations bound to a shared model: planned once, pulled many times.
class SHARDWIRE_API Subscription {
 public:
  /// Waits for a version, and reads it straight into the destinations. A failure with
  /// `Error::partial` may leave them half written.
  Report pull(const PullOptions& options = {});
  [[nodiscard]] Handle<Report> pull_async(PullOptions options = {});
  /// Like `pull`, but into a copy that it keeps. The destinations and `version` stay as they are.
  Report stage(const PullOptions& options = {}, StageMemory memory = StageMemory::Device);
  [[nodiscard]] Handle<Report> stage_async(PullOptions options = {},
                                           StageMemory memory = StageMemory::Device);
  /// Copies the staged version to the destinations, once `streams` have done with them, and returns
  /// its number. It involves no other process.
  std::uint64_t commit(const CudaStreams& streams = {});
  /// The version that `commit` would write, if any.
  [[nodiscard]] std::optional<std::uint64_t> staged_version() const;
  /// The version in the destinations. None from a pull's first write until its success.
  [[nodiscard]] std::optional<std::uint64_t> version() const;
  /// The newest version that all trainers have published, if any. It does not wait for one.
  [[nodiscard]] std::optional<std::uint64_t> available(Seconds timeout = kDefaultTimeout) const;
  /// Whether it reshares any of these bytes, so that changing them takes a `retract`.
  [[nodiscard]] bool serves(std::span<const std::span<const std::byte>> memory) const;
  /// Stops resharing until the next pull. Once it returns, the destinations may be changed.
  void retract();
  /// Cancels pulls and stages, retracts, and lets go of all registrations, buffers and provided
  /// parts, so that their memory can be freed. It then holds no version. The next pull binds again.
  void release();
  /// The last pull or stage as a table.
  [[nodiscard]] std::string explain() const;
  /// Cancels its calls, waits for them, and lets go of the destinations. It then neither reshares
  /// nor counts for `Share::wait_pulled`.
  void close();

 private:
  friend class Client;
  explicit Subscription(std::shared_ptr<engine::Subscriber> subscriber);

  std::shared_ptr<engine::Subscriber> subscriber_;
};

/// Reads slices from volumes. Copies of a Client refer to the same one.
class SHARDWIRE_API Client {
 public:
  /// Connects to the registry at HOST:PORT or `etcd://HOST:PORT`. Fails at once if nothing listens.
  explicit Client(const std::string& registry, const ClientOptions& options = {});

  /// The general read, at the cost of one look-up. The `get` calls are short forms of it.
  Fetched fetch(const std::vector<Request>& requests, const ReadOptions& options = {});
  [[nodiscard]] Handle<Fetched> fetch_async(std::vector<Request> requests,
                                            ReadOptions options = {});

  /// A new tensor, with the properties that the source was published with.
  TensorView get(const std::string& key, const AnySlice& slice = {},
                 const ReadOptions& options = {});
  [[nodiscard]] Handle<TensorView> get_async(std::string key, AnySlice slice = {},
                                             ReadOptions options = {});
  /// Fills the part's tensor in place.
  Report get(const Part& part, const ReadOptions& options = {});
  [[nodiscard]] Handle<Report> get_async(const Part& part, ReadOptions options = {});
  /// Fills each part's tensor in place. The keys of one share all arrive in one version.
  Report get_batch(const std::vector<Part>& parts, const ReadOptions& options = {});
  [[nodiscard]] Handle<Report> get_batch_async(const std::vector<Part>& parts,
                                               ReadOptions options = {});
  /// Reads what `Volume::put_bytes` has stored. Throws InvalidArgument if the key is a tensor.
  std::vector<std::byte> get_bytes(const std::string& key, const ReadOptions& options = {});

  /// Throws KeyNotFound or Incomplete unless the key can be read.
  KeyInfo info(const std::string& key, Seconds timeout = kDefaultTimeout);
  /// Waits until the key can be read, at `min_version` or later.
  KeyInfo wait(const std::string& key, Seconds timeout = kDefaultTimeout,
               std::uint64_t min_version = 0);
  /// `exists`, `keys` and `num_keys` see only keys that can be read.
  bool exists(const std::string& key, Seconds timeout = kDefaultTimeout);
  std::vector<std::string> keys(const std::string& prefix = "", Seconds timeout = kDefaultTimeout);
  std::size_t num_keys(Seconds timeout = kDefaultTimeout);
  /// Every key that starts with `prefix`, incomplete ones too, in order.
  std::vector<KeyInfo> list(const std::string& prefix = "", Seconds timeout = kDefaultTimeout);
  /// The models, volumes, readers and keys that `prefix` concerns, from one look-up.
  Survey survey(const std::string& prefix = "", const SurveyOptions& options = {});
  /// Returns once every owner has dropped the key; false if there was none.
  bool delete_key(const std::string& key, Seconds timeout = kDefaultTimeout);

  /// May come before the trainers do.
  Subscription subscribe(const std::string& name, std::vector<Part> parts,
                         const SubscribeOptions& options = {});
  Subscription subscribe(const std::string& name, PartsProvider parts,
                         const SubscribeOptions& options = {});

  [[nodiscard]] Counters counters() const;
  [[nodiscard]] Metrics metrics(const Labels& labels = {}) const;
  /// Cancels the calls in progress and waits for them. Closes its subscriptions too.
  void close();

 private:
  std::shared_ptr<engine::ClientCore> core_;
};

}  // namespace shardwire
