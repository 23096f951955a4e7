#pragma once

#include <memory>
#include <optional>

#include "core/concurrency/mailbox.hpp"
#include "net/ids_generated.h"
#include "registry/directory.hpp"

namespace shardwire::engine {

/// Says where a volume or a subscription runs, for as long as the directory's session lasts.
void announce_process(registry::Directory& directory, const std::string& key, VolumeId id,
                      const std::string& address);

/// Writes to the registry what training and inference must not wait for.
///
/// It does wait a moment, so that with a healthy registry the next look-up of any process sees the
/// write. While one is overdue it does not wait at all. The directory delivers them later, in
/// order.
class Announcer {
 public:
  explicit Announcer(registry::Directory& directory) : directory_(&directory) {}

  /// Returns the result of the newest transaction that has been answered since the last call.
  std::optional<registry::Result> send(registry::Transaction transaction);
  /// Whether the last one has been answered.
  [[nodiscard]] bool is_up_to_date() const { return unanswered_ == 0; }

 private:
  using Answers = Mailbox<std::optional<registry::Result>>;

  registry::Directory* directory_;
  std::shared_ptr<Answers> answers_ = std::make_shared<Answers>();
  std::size_t unanswered_ = 0;
};

}  // namespace shardwire::engine
