#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "endpoint/descriptor.hpp"
#include "endpoint/write_server.hpp"

namespace shardwire::endpoint {

/// Checked and simplified copies between two regions, with offsets from the start of each.
struct Pairing {
  Window local;
  bool local_is_constant = false;
  std::shared_ptr<const Descriptor> remote;
  std::vector<StridedCopy> copies;
};

/// How a batch moves its bytes. One thread at a time runs it.
class Plan : Immovable {
 public:
  virtual ~Plan() = default;

  virtual Report run(const std::optional<std::string>& notification, const Deadline& deadline) = 0;
  /// Whether the next run is a short copy in memory, quicker than waking another thread.
  [[nodiscard]] virtual bool is_instant() const { return false; }
};

std::unique_ptr<Plan> plan_read(datapath::DataPath& data_path, const datapath::PeerAddress& peer,
                                const std::vector<Pairing>& pairings, Method method,
                                const Deadline& deadline);
std::unique_ptr<Plan> plan_write(datapath::DataPath& data_path, const datapath::PeerAddress& peer,
                                 const std::vector<Pairing>& pairings, Method method,
                                 const Deadline& deadline);

}  // namespace shardwire::endpoint
