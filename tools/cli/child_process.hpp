#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "core/concurrency/deadline.hpp"
#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"

namespace shardwire::tools {

/// This program again, running one subcommand. It is killed on destruction.
class ChildProcess : Immovable {
 public:
  explicit ChildProcess(std::string subcommand);
  ~ChildProcess();

  /// Gives the child all of its standard input.
  void send(std::string_view input);
  /// The first line of its standard output. Empty if it ends without one.
  std::string read_line(const Deadline& deadline, std::string_view activity);

 private:
  FileDescriptor socket_;
  pid_t pid_ = 0;
};

}  // namespace shardwire::tools
