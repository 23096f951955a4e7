#include "engine/client/deletion.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "core/log.hpp"
#include "datapath/peers/requests.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/records_generated.h"
#include "net/rpc/message.hpp"
#include "registry/tombstones.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kAbsentOwnerLimit{1};

/// Returns once every owner has answered, with the first failure among them.
std::optional<Error> withdraw_from_owners(datapath::DataPath& data_path, const std::string& key,
                                          const std::vector<ManifestPtr>& puts,
                                          const Deadline& deadline) {
  std::map<std::shared_ptr<datapath::Peer>, wire::WithdrawT> by_owner;
  for (const ManifestPtr& put : puts) {
    by_owner[data_path.peer(put->owner)].publications.push_back(put->publication());
  }
  std::optional<Error> failure;
  datapath::Requests requests(data_path);
  for (const auto& [owner, request] : by_owner) {
    requests.send(
        {.peer = owner,
         .verb = wire::Verb::Withdraw,
         .body = net::encode(request),
         .on_reply = [&](const auto& reply) { failure = failure ? failure : reply.error; },
         .reconnect = [&, to = owner] { return data_path.peer(to->address()); }});
  }
  if (!requests.try_wait(Seconds::max(), deadline)) {
    deadline.fail_timeout(fmt::format("deleting '{}'", key));
  }
  return failure;
}

/// Whether the volume that was dialled has ended for good.
bool has_gone(const datapath::Peer& owner, const net::Reply& reply, std::uint64_t own_host) {
  const datapath::PeerAddress& address = owner.address();
  if (address.host != own_host && net::HostPort::parse(address.address).is_loopback()) return false;
  if (reply.error) return owner.was_refused() || reply.error->code() == ErrorCode::AuthFailed;
  return !reply.body().empty() && net::decode<wire::LeaseStateT>(reply.body()).wrong_volume;
}

/// A volume that the registry does not list may still answer. Once it has dropped the key, no
/// restart of the registry can bring that back. The tombstone is for those that do not answer.
void tell_absent_owners(ClientCore& client, const std::string& key,
                        const registry::Tombstone& tombstone, const Deadline& deadline) {
  const auto suspects = client.data_path.health().suspects();
  registry::Transaction forgetting;
  datapath::Requests requests(client.data_path);
  for (const registry::Record& holder : tombstone.absent_holders) {
    try {
      const auto contact = net::decode<record::ManifestT>(holder.value);
      const VolumeId id = contact.owner_id;
      const auto owner = client.data_path.peer({id, contact.owner_address, contact.owner_host});
      Bytes body =
          net::encode(wire::WithdrawT{.key = key, .deleted_at = tombstone.revision, .volume = id});
      // One that is frozen holds up one delete only.
      if (suspects.contains(id)) {
        owner->call(wire::Verb::Withdraw, std::move(body), [](const net::Reply&) {});
        continue;
      }
      requests.send({owner, wire::Verb::Withdraw, std::move(body), [&, owner](const auto& reply) {
                       if (has_gone(*owner, reply, client.data_path.address().host))
                         forgetting.erases.push_back({holder.key, false});
                     }});
    } catch (const Error& error) {
      log(LogLevel::Debug, error.what());
    }
  }
  requests.try_wait(std::min(kAbsentOwnerLimit, Seconds(deadline.remaining()) / 2), deadline);
  if (!forgetting.erases.empty()) client.directory->transact(std::move(forgetting), deadline);
}

}  // namespace

bool delete_key(ClientCore& client, const std::string& key, const Deadline& deadline) {
  record_keys::check(key, "key");
  // First, so that an owner which returns meanwhile is either looked up or sees this.
  const auto tombstone =
      registry::forbid_return(*client.directory, record_keys::puts_of(key), deadline);
  const Lookup lookup = client.catalog.find({&key, 1}, deadline);
  if (const auto share = lookup.share_of(key)) {
    invalid("cannot delete '{}': the name '{}' is shared; close the share", key, share->run().name);
  }
  tell_absent_owners(client, key, tombstone, deadline);
  const std::vector<ManifestPtr>& puts = lookup.puts.at(key);
  if (const auto failure = withdraw_from_owners(client.data_path, key, puts, deadline)) {
    throw in_context(fmt::format("cannot delete '{}'", key), *failure);
  }
  if (puts.empty()) return false;
  // An owner that is cut off from the registry has dropped the key, but is still listed with it.
  registry::Transaction unlisting;
  for (const ManifestPtr& put : puts) {
    unlisting.erases.push_back({record_keys::put(key, put->publication()), false});
  }
  client.directory->transact(std::move(unlisting), deadline);
  return true;
}

}  // namespace shardwire::engine
