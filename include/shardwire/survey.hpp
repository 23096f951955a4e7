#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/export.h"
#include "shardwire/options.hpp"
#include "shardwire/tensor.hpp"

// What a registry knows.
namespace shardwire {

/// The slice of a key that one volume holds.
struct ShardInfo {
  std::string volume;  ///< Its address.
  std::string slice;   ///< For people to read, such as "[0:4, 0:8]".
  Shape local_shape;
};

/// A key's whole tensor in one version, and the shards that make it up.
struct KeyInfo {
  std::string key;
  ValueKind kind = ValueKind::Tensor;
  DType dtype = DType::UInt8;
  Shape shape;
  TensorProperties properties;
  std::uint64_t version = 0;
  std::vector<ShardInfo> shards;
  std::string missing;  ///< Why the key cannot be read yet. Empty if it can.

  [[nodiscard]] bool readable() const { return missing.empty(); }
};

/// What one version of one key lacks.
struct Gap {
  std::string key;
  std::uint64_t version = 0;
  Shape shape;                 ///< Of the whole key.
  std::vector<Slice> regions;  ///< All that no shard holds.
  std::string conflict;  ///< If its shards disagree on a type: how. There are no regions then.
};

/// A version that some rank of a run offers.
struct VersionInfo {
  std::uint64_t version = 0;
  std::vector<std::int64_t> missing_ranks;  ///< They have yet to publish it, or are gone.
  std::vector<std::int64_t> passed_ranks;   ///< They offer only later ones.
  std::vector<Gap> gaps;                    ///< A key that only absent ranks hold is not known.

  /// Whether no rank lacks it, and its shards cover every key.
  [[nodiscard]] bool complete() const {
    return missing_ranks.empty() && passed_ranks.empty() && gaps.empty();
  }
};

/// One trainer of a run.
struct RankInfo {
  std::int64_t rank = 0;
  std::string volume;                   ///< Its address. Empty until the rank publishes.
  std::vector<std::uint64_t> versions;  ///< Those that it last announced as on offer.
};

/// Whether a run is the one that subscriptions read.
enum class RunState : std::uint8_t {
  Current = 0,     ///< The one that is read.
  Diminished = 1,  ///< The same, but it has lost ranks, and serves what the others hold.
  Incomplete = 2,  ///< It cannot be read until all its ranks have published.
  Superseded = 3,  ///< Another has completed since.
};

SHARDWIRE_API std::string_view to_string(RunState state);

/// One start of a training job: the ranks whose shares belong together.
struct RunInfo {
  std::string id;
  std::string name;  ///< `ShareOptions::run`.
  RunState state = RunState::Incomplete;
  std::int64_t world_size = 0;
  std::uint64_t keys = 0;
  std::uint64_t bytes = 0;                 ///< Of the whole tensors.
  std::vector<RankInfo> ranks;             ///< Those that have joined, in order.
  std::vector<std::int64_t> absent_ranks;  ///< They have not called `share`, or are gone.
  std::vector<VersionInfo> versions;       ///< Newest first.
};

/// A name that is shared.
struct ModelInfo {
  std::string name;
  std::vector<RunInfo> runs;  ///< In the order of RunState.
};

/// A volume that the registry lists, and the process that it is in.
struct VolumeInfo {
  std::string id;  ///< As in its metrics.
  std::string address;
  std::string host;  ///< The name of its machine.
  std::int64_t pid = 0;
  std::uint64_t shards = 0;
  std::uint64_t bytes = 0;  ///< Of those shards.
};

/// A subscription.
struct ReaderInfo {
  std::string id;
  std::string model;
  /// False for one that has pulled and is gone. Only its `version` and `run` are then known.
  bool connected = false;
  std::string client;  ///< The id in its client's metrics.
  std::string host;
  std::int64_t pid = 0;
  std::optional<std::uint64_t> version;  ///< The last that it has pulled,
  std::string run;                       ///< and the id of that version's run.
  std::string reshares_at;               ///< An address, if it reshares.
  std::optional<std::uint64_t> offers;   ///< What it serves there. That may still be arriving.
};

/// How much `Client::survey` lists, and how long it may take.
struct SurveyOptions {
  bool keys = true;  ///< False leaves `Survey::keys` empty, which is faster for a large job.
  Seconds timeout = kDefaultTimeout;
};

/// Who holds and who reads what under a prefix, as the registry knows it.
struct Survey {
  std::vector<ModelInfo> models;
  std::vector<VolumeInfo> volumes;
  std::vector<ReaderInfo> readers;
  std::vector<KeyInfo> keys;         ///< As from `Client::list`.
  std::vector<Gap> incomplete_puts;  ///< Also those of keys whose older version can be read.
};

}  // namespace shardwire
