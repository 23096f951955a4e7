#pragma once

#include <optional>
#include <vector>

#include "datapath/transfer/peer_batch.hpp"
#include "endpoint/descriptor.hpp"
#include "shardwire/report.hpp"

namespace shardwire::endpoint {

/// Finds out whether regions are still open, from their words.
class OpenCheck {
 public:
  OpenCheck(datapath::DataPath& data_path, const datapath::PeerAddress& peer,
            const Remotes& remotes);

  /// Throws VersionRevoked if one is not. The report is of reading the words.
  Report run(const Deadline& deadline);

 private:
  datapath::DataPath& data_path_;
  std::vector<std::uint64_t> ids_;
  datapath::Block words_;
  std::optional<datapath::PeerBatch> batch_;
};

Error stale_descriptor_error(const std::string& address, bool partial);

}  // namespace shardwire::endpoint
