#include "engine/deletion.hpp"

#include <map>
#include <utility>

#include "endpoint/inquiry.hpp"
#include "engine/names.hpp"
#include "net/message.hpp"

namespace shardwire::engine {
namespace {

/// Returns once every owner has answered, with the first failure among them.
std::optional<Error> withdraw_from_owners(endpoint::Endpoint& endpoint, const std::string& key,
                                          const std::vector<ManifestPtr>& puts,
                                          const Deadline& deadline) {
  std::map<std::shared_ptr<endpoint::Peer>, wire::WithdrawT> by_owner;
  for (const ManifestPtr& put : puts) {
    by_owner[endpoint.peer(put->owner)].publications.push_back(put->id);
  }
  endpoint::Inquiry<const endpoint::Peer*> inquiry(endpoint);
  for (const auto& [owner, request] : by_owner) {
    inquiry.ask(owner.get(), owner, wire::Verb::Withdraw, net::encode(request));
  }
  std::optional<Error> failure;
  for (std::size_t i = 0; i < by_owner.size(); ++i) {
    const auto reply = inquiry.try_pop(deadline);
    if (!reply) deadline.fail_timeout(fmt::format("deleting '{}'", key));
    if (!failure) failure = reply->second.error;
  }
  return failure;
}

}  // namespace

bool delete_key(ClientCore& client, const std::string& key, const Deadline& deadline) {
  names::check(key, "key");
  // First, so that an owner which returns meanwhile is either looked up or sees this.
  client.directory->forbid_return(names::puts_of(key), deadline);
  const Lookup lookup = client.catalog.find({&key, 1}, deadline);
  if (const auto share = lookup.share_of(key)) {
    invalid("cannot delete '{}': the name '{}' is shared; close the share", key, share->run().name);
  }
  const std::vector<ManifestPtr>& puts = lookup.puts.at(key);
  if (const auto failure = withdraw_from_owners(client.endpoint, key, puts, deadline)) {
    throw in_context(fmt::format("cannot delete '{}'", key), *failure);
  }
  if (puts.empty()) return false;
  // An owner that is cut off from the registry has dropped the key, but is still listed with it.
  registry::Transaction unlisting;
  for (const ManifestPtr& put : puts) {
    unlisting.erases.push_back({names::put(key, put->id), false});
  }
  client.directory->transact(std::move(unlisting), deadline);
  return true;
}

}  // namespace shardwire::engine
