// Takes the place of the transport in a build without libfabric's headers.
#include "core/fail.hpp"
#include "libfabric/libfabric.hpp"

namespace shardwire::libfabric {
namespace {

[[noreturn]] void fail_absent() {
  fail(ErrorCode::Unsupported,
       "this build has no libfabric support; install its headers (on Debian: libfabric-dev) and "
       "build again with SHARDWIRE_LIBFABRIC on");
}

}  // namespace

std::unique_ptr<transport::Transport> make_transport(const std::vector<std::string>& /*devices*/,
                                                     bool /*named*/) {
  fail_absent();
}

std::vector<std::string> describe_library(const std::vector<std::string>& /*devices*/) {
  fail_absent();
}

}  // namespace shardwire::libfabric
