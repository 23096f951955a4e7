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
#include "shardwire/metrics.hpp"
#include "shardwire/options.hpp"
#include "shardwire/quantize.hpp"
#include "shardwire/tensor.hpp"

namespace shardwire {

namespace engine {
class VolumeCore;
class Publisher;
}  // namespace engine

/// How readers reach a `Volume`, and how long it waits for them.
struct VolumeOptions {
  TransportOptions transport{};
  /// HOST:PORT. Empty means a free port on an address that the registry's other users can reach.
  std::string listen{};
  /// How long replacing or deleting a key that was put in place waits for its readers.
  Seconds patience = kDefaultPatience;
};

/// Which version a put makes, and whether it copies the memory.
struct PutOptions {
  /// Without it a whole tensor replaces the newest version, and a shard is version 0.
  std::optional<std::uint64_t> version{};
  /// False registers the memory in place. It must not change until the key is deleted, or every
  /// put of a newer version has returned.
  bool copy = true;
  Seconds timeout = kDefaultTimeout;
  CudaStreams streams{};  ///< Those that produce the tensors.
  /// Takes digests now, so that a reader that verifies notices any later change. Otherwise they are
  /// taken when the first such reader comes.
  bool digest = false;
};

/// This rank's place in its training job, and the form in which it publishes its parts.
struct ShareOptions {
  std::int64_t rank = 0;
  std::int64_t world_size = 1;
  /// Publishes floating tensors in this type, except quantised ones and their scales.
  std::optional<DType> dtype{};
  /// Exceptions to `dtype`, by key or shell pattern; no value keeps the tensor's own type. A key
  /// beats a pattern, and a longer pattern a shorter one.
  std::map<std::string, std::optional<DType>> dtype_overrides{};
  /// True takes a snapshot at each publish; false serves the live memory.
  bool copy = false;
  /// Ranks with the same run form one. Empty: claiming a rank a second time opens a new run.
  std::string run{};
  /// How long an update waits for readers before it revokes their version.
  Seconds patience = kDefaultPatience;
  bool digest = false;  ///< As in `PutOptions`, at each publish.
  /// Takes the name over even from a run whose ranks are all alive. Every rank passes it.
  bool replace = false;
  /// With no `run`: only ranks with the same job form one.
  std::string job{};
  /// Asked before a provider is. If it returns false, the provider's last parts still hold, and
  /// the caller has kept alive those that are copied.
  std::function<bool()> parts_changed{};
  /// Keeps track of the elements that change, so that a reader of one of the last four versions
  /// gets only those. Without `copy`, it keeps one copy of the parts for that.
  bool delta = false;
  /// With `copy`, the most snapshots to keep. Beyond two, one is made only when readers hold the
  /// others.
  std::int64_t max_snapshots = kDefaultMaxSnapshots;
  /// Publishes the matching weights in block FP8. `dtype` then applies to the others.
  std::optional<BlockFP8> quantize{};
  /// For `quantize`, if blocks straddle ranks: a collective over all that hold any of this rank's
  /// weights. `share` and `publish` are then collective, and fail on all those ranks or on none.
  AllReduceMax group{};
};

/// Called at each publish or pull, so that storage which has moved is bound anew.
using PartsProvider = std::function<std::vector<Part>()>;

/// One rank's part of a model, registered once and published many times.
class SHARDWIRE_API Share {
 public:
  /// Offers the parts as `version`, which must rise. Served in place, it retracts first.
  void publish(std::uint64_t version, const CudaStreams& streams = {});
  /// Returns once no reader can succeed on the live memory, which may then be changed. What is
  /// served from copies stays readable.
  void retract();
  /// Takes every version off offer, and lets go of all registrations, snapshots and provided parts,
  /// so that their memory can be freed. The run goes on, and the next publish binds again.
  void release();
  /// After `retract`: offers the last version again if the parts are provably as they were then.
  /// Returns whether it is on offer.
  bool restore(const CudaStreams& streams = {});
  /// Whether readers can succeed on any of these bytes, so that changing them takes a `retract`.
  [[nodiscard]] bool serves(std::span<const std::span<const std::byte>> memory) const;
  /// Retracts, runs `body`, then publishes. If `body` throws, it tries to `restore`.
  void update(std::uint64_t version, const std::function<void()>& body,
              const CudaStreams& streams = {});
  /// Throws what `publish(version)` would for the number. Call it before a `retract` of your own.
  void check_version(std::uint64_t version) const;
  /// Waits until `readers` subscriptions that are open hold the last published version.
  void wait_pulled(std::int64_t readers, Seconds timeout = kDefaultTimeout);
  /// The same for `version` or a later one, which bounds how far they may fall behind.
  void wait_pulled(std::int64_t readers, std::uint64_t version, Seconds timeout = kDefaultTimeout);
  /// The newest version on offer.
  [[nodiscard]] std::optional<std::uint64_t> version() const;
  /// Takes every version off offer, and leaves the run. Readers of the live memory get
  /// `ShareOptions::patience` to finish.
  void close();

 private:
  friend class Volume;
  explicit Share(std::shared_ptr<engine::Publisher> publisher);

  std::shared_ptr<engine::Publisher> publisher_;
};

/// Owns memory and serves it to clients. Copies of a Volume refer to the same one.
class SHARDWIRE_API Volume {
 public:
  /// Connects to the registry at HOST:PORT or `etcd://HOST:PORT`, and starts to listen for readers.
  explicit Volume(const std::string& registry, const VolumeOptions& options = {});

  /// Offers a whole tensor as `key`. By default it serves a copy, which stays in this process.
  void put(const std::string& key, const TensorView& tensor, const PutOptions& options = {});
  /// Offers one shard. The key can be read once the shards of one version cover all of it.
  void put(const Part& part, const PutOptions& options = {});
  /// Checks every part before it publishes any. `values` are stored as with `put_bytes`.
  void put_batch(const std::vector<Part>& parts, const PutOptions& options = {},
                 const std::map<std::string, std::span<const std::byte>>& values = {});
  /// Offers a value that is no tensor, for `Client::get_bytes`.
  void put_bytes(const std::string& key, std::span<const std::byte> value,
                 const PutOptions& options = {});

  /// A tensor in volume memory, the fastest source for `copy = false` and for `share`.
  TensorView empty(const Shape& shape, DType dtype, Device device = {});

  /// Clients see each part's key as "name/key" once every rank has published.
  Share share(const std::string& name, std::vector<Part> parts, const ShareOptions& options = {});
  Share share(const std::string& name, PartsProvider parts, const ShareOptions& options = {});

  /// The HOST:PORT at which it serves readers, and by which reports and surveys name it.
  [[nodiscard]] std::string address() const;
  [[nodiscard]] Counters counters() const;
  [[nodiscard]] Metrics metrics(const Labels& labels = {}) const;
  /// Withdraws everything, and closes its shares. Reads that have not finished fail.
  void close();

 private:
  std::shared_ptr<engine::VolumeCore> core_;
};

}  // namespace shardwire
