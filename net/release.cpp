#include "net/release.hpp"

#include "core/fail.hpp"

namespace shardwire::net {

Release Release::ours() {
  return {.protocol = kProtocol, .minor = SHARDWIRE_MINOR, .major = SHARDWIRE_MAJOR};
}

std::optional<Error> Release::refusal() const {
  if (protocol == kProtocol) return {};
  return make_error(ErrorCode::Unsupported,
                    "it runs release {}.{} (protocol {}), and this process release {}.{} "
                    "(protocol {}); all processes of a job must run one release",
                    major, minor, protocol, ours().major, ours().minor, kProtocol);
}

}  // namespace shardwire::net
