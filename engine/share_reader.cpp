#include "engine/share_reader.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/text.hpp"

namespace shardwire::engine {
namespace {

constexpr std::size_t kKeysListed = 20;

std::string describe_keys(const std::vector<std::string>& keys, std::size_t most) {
  if (keys.size() == 1) return fmt::format("the key '{}'", keys.front());
  return fmt::format("these {} keys: {}", keys.size(), join(keys, ", ", most));
}

bool differ_by_a_prefix(const std::string& left, const std::string& right) {
  return left.ends_with('.' + right) || right.ends_with('.' + left);
}

/// Naming keys that nobody asked for shows a difference in prefixes, such as a wrapper's "module.".
std::string describe_missing(const Run& run, const std::vector<Request>& requests,
                             const std::vector<std::string>& missing) {
  std::set<std::string> asked;
  for (const Request& request : requests) asked.insert(request.key.substr(run.name.size() + 1));
  std::vector<std::string> unasked = run.keys();
  std::erase_if(unasked, [&](const std::string& key) { return asked.contains(key); });
  const auto like = std::ranges::find_if(
      unasked, [&](const std::string& key) { return differ_by_a_prefix(key, missing.front()); });
  if (like != unasked.end()) {
    return fmt::format("no rank of '{}' has {}; it has '{}', so the names may differ by a prefix",
                       run.name, describe_keys(missing, 3), *like);
  }
  return fmt::format("no rank of '{}' has {}{}", run.name, describe_keys(missing, kKeysListed),
                     unasked.empty() ? "" : "; not asked for: " + join(unasked, ", ", 3));
}

}  // namespace

ShareReader::ShareReader(ClientCore& client, std::string name, std::vector<Request> requests,
                         bool strict)
    : client_(client), name_(std::move(name)), requests_(std::move(requests)), strict_(strict) {}

std::string_view ShareReader::key_of(std::size_t request) const {
  return std::string_view(requests_[request].key).substr(name_.size() + 1);
}

Errand ShareReader::errand(LeaseSet& leases, std::uint64_t version) const {
  return {plan_.get(), &leases, version,
          [this](std::size_t target, const Suppliers&) { return run_.holders(key_of(target)); }};
}

std::optional<std::string> ShareReader::plan_for(const Run& run) {
  const auto same = [](const Member& left, const Member& right) {
    return left.state->id == right.state->id && left.manifest->id == right.manifest->id;
  };
  if (plan_ && std::ranges::equal(run.members, run_.members, same) && !plan_->is_stale()) {
    run_ = run;
    return {};
  }
  std::vector<Located> located;
  std::vector<std::string> missing;
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    const Located& found = located.emplace_back(run.locate(std::string(key_of(i))));
    if (found.holders.empty()) {
      missing.emplace_back(key_of(i));
    } else if (found.problem &&
               (!run.diminished || found.problem->code() != ErrorCode::Incomplete)) {
      found.require();
    }
  }
  // A key may have gone with a rank, unless it was missing before too.
  if (run.diminished && !missing.empty() && (run.id != run_.id || missing != missing_keys_)) {
    return fmt::format("{}, and {}", run.missing, describe_missing(run, requests_, missing));
  }
  if (!missing.empty() && (strict_ || missing.size() == requests_.size())) {
    const std::string message = describe_missing(run, requests_, missing);
    if (strict_) throw Error(ErrorCode::KeyNotFound, message);
    log(LogLevel::Warning, "nothing is pulled: " + message);
  }
  plan_.reset();
  if (!destinations_ || destinations_->is_stale() || !destinations_->fit(located)) {
    destinations_.reset();
    destinations_ = std::make_shared<Destinations>(client_.endpoint, requests_, located,
                                                   std::make_shared<endpoint::RemapWatch>());
  }
  try {
    plan_ = std::make_unique<ReadPlan>(client_, destinations_, located);
  } catch (const Error& error) {
    if (!run.diminished || error.code() != ErrorCode::Incomplete) throw;
    return fmt::format("{} ({})", run.missing, error.what());
  }
  run_ = run;
  missing_keys_ = std::move(missing);
  ++client_.plans_built;
  return {};
}

}  // namespace shardwire::engine
