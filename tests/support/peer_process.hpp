#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>

#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {

/// A volume and a client in another process, which obeys the lines listed in peer_main.cpp.
class PeerProcess : Immovable {
 public:
  PeerProcess(const std::string& registry, const std::string& transport,
              const std::string& device = "", std::int64_t staging_bytes = 64 << 20);
  ~PeerProcess();

  void send(const std::string& command);
  /// The answer to the oldest command. A failure reads as "CODE: message".
  std::string answer();
  std::string ask(const std::string& command);
  /// Throws unless the command succeeds.
  void run(const std::string& command);
  void keep_tensors_in(Storage storage);
  std::uint64_t counter(const std::string& name);

  /// Returns once every thread of the process has stopped.
  void freeze() const;
  void await_frozen() const;
  void thaw() const;
  void kill();

 private:
  FileDescriptor socket_;
  pid_t pid_ = 0;
};

/// Whether `condition` comes true within a minute.
bool eventually(const std::function<bool()>& condition);

/// The entries of a folder of this process under /proc, such as "fd" or "task".
std::int64_t count_own(const std::string& folder);
std::int64_t own_page_faults();

}  // namespace shardwire::test
