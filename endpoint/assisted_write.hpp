#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "datapath/peers/data_path.hpp"
#include "endpoint/write_items.hpp"
#include "shardwire/report.hpp"

// A write that no NIC can do alone is assisted: the writer asks the owner to read from it. So
// writes get every method and GPU path that reads have, and the owner checks and can stop them.
namespace shardwire::endpoint {

/// How long an owner has to confirm that a cancelled write has stopped.
inline constexpr Seconds kStopPatience{5};

/// The reply for a write that ended with `report`, or with `error`.
Bytes encode_outcome(const Report& report, const std::optional<Error>& error = {});

/// Has `owner` fetch the items in `request`. Unless it throws PeerLost, nothing lands afterwards.
Report request_write(datapath::DataPath& data_path, const datapath::PeerAddress& owner,
                     messages::AssistedWriteT& request, const Deadline& deadline);

/// A request of its own: sent with data, it could follow bytes that were fetched after the writer
/// had given up.
void send_notification(datapath::DataPath& data_path, const datapath::PeerAddress& owner,
                       std::string_view message, const Deadline& deadline);
/// The same, without the wait. Unless it throws, `done` runs once, on any thread.
void start_notification(datapath::DataPath& data_path, const datapath::PeerAddress& owner,
                        std::string_view message,
                        std::function<void(const std::optional<Error>&)> done);

}  // namespace shardwire::endpoint
