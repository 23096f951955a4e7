#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/text.hpp"
#include "engine/records_generated.h"

/// Where the engine's records lie in the directory. A NUL ends each name, which cannot hold one.
///
///   k/KEY\0PUBLICATION     Manifest of one shard that was put
///   s/NAME\0c              Completed: the last run to have had all its ranks, and those before it
///   s/NAME\0r/RUN/m/MEMBER Manifest of one rank of a share
///   s/NAME\0r/RUN/s/MEMBER Member: what that rank offers
///   t/NAME\0RUN/OFFER/MEMBER  empty: the same offer, in a form that can be counted
///   r/NAME\0u/JOB          RunSize of that job's newest run that has no name
///   r/NAME\0c/JOB/RANK     Member that has claimed this rank in that run
///   r/NAME\0n/RUN          RunSize of a named run
///   p/NAME\0RUN/READER     Pulled: the last version that a subscription finished
///   f/NAME\0s/READER       Relay: what a subscription that reshares offers
///   f/NAME\0m/MANIFEST     its Manifest
///   w/NAME\0READER         Process of a subscription that is open
///   v/VOLUME               Process of a volume
///   d/...                  the long lists of manifests (registry/shared_value.hpp)
///   ~/k/KEY\0              the directory's note that the key was deleted
///   ~...                   its other records about deletes (registry/tombstones.hpp)
namespace shardwire::engine::record_keys {

enum class Table : char {
  Puts = 'k',
  Shares = 's',
  Tallies = 't',
  Memberships = 'r',
  Pulls = 'p',
  Relays = 'f',
  Readers = 'w',
  Volumes = 'v',
};

/// A table's records of all names that start with `prefix`, and those of one name.
std::string starting(Table table, std::string_view prefix);
inline std::string of(Table table, std::string_view name) {
  return starting(table, name) + '\0';
}

/// Refuses a key or share name that is empty, too long, or holds a NUL.
void check(std::string_view name, std::string_view what);

/// The names that a share holding `key` could have: "a" and "a/b" for "a/b/c".
std::vector<std::string> ancestors(std::string_view key);

/// The key or share name in a record's key.
std::string name_in(std::string_view record_key);

inline std::string puts_of(std::string_view key) {
  return of(Table::Puts, key);
}
inline std::string put(std::string_view key, PublicationId publication) {
  return puts_of(key) + format_id(publication);
}
PublicationId publication_in(const std::string& record_key);

inline std::string share(std::string_view name) {
  return of(Table::Shares, name);
}
inline std::string completed(std::string_view name) {
  return share(name) + 'c';
}
/// The name is shared for as long as there is a record under this prefix.
inline std::string members(std::string_view name) {
  return share(name) + "r/";
}
inline std::string run(std::string_view name, RunId run) {
  return members(name) + format_id(run) + '/';
}
inline std::string manifests(std::string_view name, RunId run) {
  return record_keys::run(name, run) + "m/";
}
inline std::string manifest(std::string_view name, RunId run, MemberId member) {
  return manifests(name, run) + format_id(member);
}
inline std::string states(std::string_view name, RunId run) {
  return record_keys::run(name, run) + "s/";
}
inline std::string state(std::string_view name, RunId run, MemberId member) {
  return states(name, run) + format_id(member);
}

/// In a run with fewer ranks, reading their states costs no more than counting them.
inline constexpr std::int64_t kFewestTalliedRanks = 8;
/// The members whose `latest` and `offered` are those of `state`.
std::string tallies(std::string_view name, const record::MemberT& state);
inline std::string tally(std::string_view name, const record::MemberT& state) {
  return tallies(name, state) + format_id(state.id);
}

enum class ShareRecord : std::uint8_t { Completed, Manifest, State };
ShareRecord kind_of(std::string_view record_key);

inline std::string membership(std::string_view name) {
  return of(Table::Memberships, name);
}
inline std::string newest_run(std::string_view name, std::uint64_t job) {
  return membership(name) + "u/" + format_id(job);
}
inline std::string run_size(std::string_view name, RunId run) {
  return membership(name) + "n/" + format_id(run);
}
inline std::string claims(std::string_view name, std::uint64_t job) {
  return membership(name) + "c/" + format_id(job) + '/';
}
inline std::string claim(std::string_view name, std::uint64_t job, std::int64_t rank) {
  return claims(name, job) + format_id(rank);
}

inline std::string relays(std::string_view name) {
  return of(Table::Relays, name) + "s/";
}
inline std::string relay(std::string_view name, SubscriptionId reader) {
  return relays(name) + format_id(reader);
}
inline std::string relay_manifest(std::string_view name, ManifestId manifest) {
  return of(Table::Relays, name) + "m/" + format_id(manifest);
}

inline std::string pulls(std::string_view name) {
  return of(Table::Pulls, name);
}
inline std::string pulls(std::string_view name, RunId run) {
  return pulls(name) + format_id(run) + '/';
}
inline std::string pulled(std::string_view name, RunId run, SubscriptionId reader) {
  return pulls(name, run) + format_id(reader);
}

inline std::string readers(std::string_view name) {
  return of(Table::Readers, name);
}
inline std::string reader(std::string_view name, SubscriptionId reader) {
  return readers(name) + format_id(reader);
}
inline std::string volume(VolumeId volume) {
  return starting(Table::Volumes, format_id(volume));
}
/// Ids in the key of a `pulled` record, as text. The reader's also ends a `relay` and a `reader`.
std::string run_in_pull(std::string_view record_key);
std::string reader_in(std::string_view record_key);

}  // namespace shardwire::engine::record_keys
