#include "verbs/routes.hpp"

#include <algorithm>
#include <cerrno>
#include <memory>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/thread.hpp"

namespace shardwire::verbs {
namespace {

int resolve(const Path& path) {
  ibv_ah_attr vector = path.address_vector();
  const Handle<ibv_ah> address(driver().create_ah(path.device().domain(), &vector));
  return address ? 0 : errno;
}

}  // namespace

RouteChecks::~RouteChecks() {
  for (std::thread& thread : threads_) thread.join();
}

void RouteChecks::start(const PortPair& pair, const Path& path) {
  if (results_.contains(pair)) return;
  const auto result = std::make_shared<std::promise<int>>();
  results_[pair] = result->get_future();
  if (path.local.fabric == Fabric::InfiniBand) {
    result->set_value(0);
    return;
  }
  threads_.reserve(kMaxPairs);
  threads_.push_back(
      start_thread("shardwire-route", [result, path] { result->set_value(resolve(path)); }));
}

bool RouteChecks::end_within(std::chrono::milliseconds limit) const {
  const auto end = Clock::now() + limit;
  return std::ranges::all_of(results_, [&](const auto& check) {
    return check.second.wait_until(end) == std::future_status::ready;
  });
}

}  // namespace shardwire::verbs
