#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"

namespace shardwire::test {

using Arguments = std::vector<std::string>;
/// A JSON object. Strings are unquoted, and other values are their JSON text.
using Fields = std::map<std::string, std::string>;

Arguments operator+(Arguments first, const Arguments& second);

struct CommandResult {
  int status = 0;  ///< Minus the signal, if one ended it.
  std::string out;
  std::string err;
  std::int64_t peak_memory = 0;

  /// Throws unless the command succeeded and each line of `out` is a JSON object.
  [[nodiscard]] std::vector<Fields> records() const;
  /// The same, for exactly one line.
  [[nodiscard]] Fields record() const;
};

/// A running `shardwire`. It is killed on destruction, and dies with the test program.
class Command : Immovable {
 public:
  /// `prepare` runs in the child before exec, and must be async-signal-safe.
  explicit Command(const Arguments& arguments, const std::function<void()>& prepare = {});
  ~Command();

  [[nodiscard]] pid_t pid() const { return pid_; }
  /// Waits for the first line of output, and returns its last word or its JSON field "address".
  std::string ready_address();
  void signal(int number) const;
  CommandResult wait();

 private:
  [[nodiscard]] bool has_ended() const;

  FileDescriptor out_;
  FileDescriptor err_;
  pid_t pid_ = 0;
};

CommandResult run_command(const Arguments& arguments);

/// Polls `condition`, and throws if it stays false for minutes.
void wait_until(const std::string& what, const std::function<bool()>& condition);

}  // namespace shardwire::test
