#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "registry/directory.hpp"

/// A long value that many processes publish is stored once, under its digest.
///
///   d/u/DIGEST/USER   ends with its writer, and says that the value is in use
///   d/v/DIGEST/PIECE  durable: the value
///   d/w/DIGEST        durable: all its pieces are there
namespace shardwire::registry {

/// SHA-256, as text.
std::string digest_of(ByteSpan value);

/// One use of a value, which stays in the directory until the last has ended. Making and ending one
/// waits for nothing, and takes effect before any later transaction of this process.
class SharedValue : Immovable {
 public:
  SharedValue(std::shared_ptr<Directory> directory, ByteSpan value);
  ~SharedValue();

 private:
  std::shared_ptr<Directory> directory_;
  std::string digest_;
  std::string use_;
};

/// By digest. Those that are not there, or not yet whole, are left out.
std::map<std::string, Bytes> read_shared_values(Directory& directory,
                                                const std::set<std::string>& digests,
                                                const Deadline& deadline);

/// Erases the values whose last users were killed.
void sweep_shared_values(Directory& directory, const Deadline& deadline);

}  // namespace shardwire::registry
