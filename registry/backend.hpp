#pragma once

#include <memory>
#include <string>

#include "registry/directory.hpp"

namespace shardwire::registry {

/// One process's session with the embedded registry or etcd. It reports a lost connection and waits
/// to be told to connect again: retrying and restoring records are the directory's job.
class Backend : Immovable {
 public:
  struct SessionInfo {
    bool resumed = false;     ///< The earlier session survived, with its records.
    std::uint64_t epoch = 0;  ///< As in `Result`.
    std::string local_host;
  };

  /// Called on the back end's own thread, never from within `connect` or `send`.
  class Observer : Immovable {
   public:
    virtual ~Observer() = default;
    virtual void opened(const SessionInfo& session) = 0;
    virtual void answered(std::uint64_t request, std::optional<Error> error, Result result) = 0;
    /// The connection has failed or ended, and what was sent on it gets no answer.
    virtual void lost(const Error& error) = 0;
  };

  struct Settings {
    std::string address;
    std::string token;
    /// The session ends when the store has heard nothing of it for this long.
    Clock::duration silence_limit{};
  };

  virtual ~Backend() = default;
  /// Gives up on the present connection, and makes another after `pause`.
  virtual void connect(Clock::duration pause) = 0;
  /// Only after `opened`. Transactions take effect in this order.
  virtual void send(std::uint64_t request, std::shared_ptr<const Transaction> transaction) = 0;
  /// Ends the session, and with `awaited` waits a little for its records to go. After it, the
  /// observer hears nothing more.
  virtual void close(bool awaited) = 0;
};

inline constexpr std::chrono::seconds kCloseLimit{2};
inline constexpr int kHeartbeatsPerSilenceLimit = 4;

inline bool is_abandoned(const Transaction& transaction) {
  return transaction.caller && transaction.caller->expired();
}

std::unique_ptr<Backend> make_server_backend(const Backend::Settings& settings,
                                             Backend::Observer& observer);
std::unique_ptr<Backend> make_etcd_backend(const Backend::Settings& settings,
                                           Backend::Observer& observer);

}  // namespace shardwire::registry
