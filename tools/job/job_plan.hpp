#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "core/immovable.hpp"
#include "layout/planning/planner.hpp"
#include "layout/planning/shard_index.hpp"
#include "shardwire/options.hpp"
#include "shardwire/report.hpp"
#include "tools/checkpoint/model.hpp"
#include "tools/job/sharding.hpp"

namespace shardwire::tools::job {

/// The traffic of each rank.
struct JobTraffic {
  std::vector<Traffic> trainers;
  std::vector<Traffic> workers;
};

/// Works out a reshard's traffic with the planner and the cost model that readers use. Tensors of
/// one shape and sharding are planned together, so its time does not grow with their number.
class JobPlan : Immovable {
 public:
  JobPlan(Sharding from, Sharding to, std::string transport, Method method);

  void add(const TensorSpec& tensor, std::int64_t count = 1);

  /// What a rank of `to` reads, by the rank of `from` that it comes from.
  [[nodiscard]] std::map<std::int64_t, Traffic> read_by(std::int64_t worker,
                                                        std::uint64_t seed = 0) const;
  /// When every rank of `to` reads its slices once.
  [[nodiscard]] JobTraffic read_by_all() const;

 private:
  /// The trainers' shards of a tensor.
  struct Holders {
    std::vector<std::size_t> ranks;
    std::vector<layout::Shard> shards;
    layout::ShardIndex index;
    std::int64_t replicas = 1;
  };

  struct Group {
    TensorSpec tensor;
    Sharding::Rule wanted;
    const Holders* holders = nullptr;
    std::int64_t count = 0;
  };

  using HoldersKey = std::tuple<DType, Shape, Sharding::Rule>;
  class Reader;

  [[nodiscard]] Holders find_holders(const TensorSpec& tensor, const Sharding::Rule& rule) const;

  Sharding from_;
  Sharding to_;
  std::string transport_;
  Method method_;
  std::map<HoldersKey, Holders> holders_;
  std::map<std::pair<HoldersKey, Sharding::Rule>, Group> groups_;
};

}  // namespace shardwire::tools::job
