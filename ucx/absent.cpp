// Takes the place of the transport in a build without UCX's headers.
#include "core/fail.hpp"
#include "ucx/ucx.hpp"

namespace shardwire::ucx {
namespace {

[[noreturn]] void fail_absent() {
  fail(ErrorCode::Unsupported,
       "this build has no UCX support; install its headers (on Debian: libucx-dev) and build "
       "again with SHARDWIRE_UCX on");
}

}  // namespace

std::unique_ptr<transport::Transport> make_transport(const std::vector<std::string>& /*devices*/) {
  fail_absent();
}

std::vector<std::string> describe_library(const std::vector<std::string>& /*devices*/) {
  fail_absent();
}

}  // namespace shardwire::ucx
