#include "engine/records/record_keys.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace shardwire::engine::record_keys {
namespace {

constexpr std::size_t kIdLetters = 16;

}  // namespace

std::string starting(Table table, std::string_view prefix) {
  return fmt::format("{}/{}", static_cast<char>(table), prefix);
}

std::string of(Table table, std::string_view name) {
  return starting(table, name) + '\0';
}

void check(std::string_view name, std::string_view what) {
  if (name.empty()) invalid("a {} cannot be empty", what);
  if (name.find('\0') != std::string_view::npos) invalid("a {} cannot hold a NUL", what);
  if (name.size() > kMaxKeyBytes) {
    fail(ErrorCode::LimitExceeded, "a {} may have {} bytes, not {}", what, kMaxKeyBytes,
         name.size());
  }
}

std::vector<std::string> ancestors(std::string_view key) {
  std::vector<std::string> found;
  for (std::size_t end = key.find('/', 1); end != std::string_view::npos;
       end = key.find('/', end + 1)) {
    found.emplace_back(key.substr(0, end));
  }
  return found;
}

std::string name_in(std::string_view record_key) {
  return std::string(record_key.substr(2, record_key.find('\0') - 2));
}

std::string puts_of(std::string_view key) {
  return of(Table::Puts, key);
}

std::string put(std::string_view key, PublicationId publication) {
  return puts_of(key) + format_id(publication);
}

PublicationId publication_in(const std::string& record_key) {
  return PublicationId{std::stoull(record_key.substr(record_key.find('\0') + 1), nullptr, 16)};
}

std::string share(std::string_view name) {
  return of(Table::Shares, name);
}

std::string completed(std::string_view name) {
  return share(name) + 'c';
}

std::string members(std::string_view name) {
  return share(name) + "r/";
}

std::string run(std::string_view name, RunId run) {
  return members(name) + format_id(run) + '/';
}

std::string manifests(std::string_view name, RunId run) {
  return record_keys::run(name, run) + "m/";
}

std::string manifest(std::string_view name, RunId run, MemberId member) {
  return manifests(name, run) + format_id(member);
}

std::string states(std::string_view name, RunId run) {
  return record_keys::run(name, run) + "s/";
}

std::string state(std::string_view name, RunId run, MemberId member) {
  return states(name, run) + format_id(member);
}

ShareRecord kind_of(std::string_view record_key) {
  const std::string_view rest = record_key.substr(record_key.find('\0') + 1);
  if (rest == "c") return ShareRecord::Completed;
  if (rest.starts_with("r/") && rest.find("/m/") != std::string_view::npos)
    return ShareRecord::Manifest;
  if (rest.starts_with("r/") && rest.find("/s/") != std::string_view::npos)
    return ShareRecord::State;
  invalid("a record of the share '{}' has a damaged key", name_in(record_key));
}

std::string membership(std::string_view name) {
  return of(Table::Memberships, name);
}

std::string newest_run(std::string_view name, std::uint64_t job) {
  return membership(name) + "u/" + format_id(job);
}

std::string run_size(std::string_view name, RunId run) {
  return membership(name) + "n/" + format_id(run);
}

std::string claims(std::string_view name, std::uint64_t job) {
  return membership(name) + "c/" + format_id(job) + '/';
}

std::string claim(std::string_view name, std::uint64_t job, std::int64_t rank) {
  return claims(name, job) + format_id(rank);
}

std::string relays(std::string_view name) {
  return of(Table::Relays, name) + "s/";
}

std::string relay(std::string_view name, SubscriptionId reader) {
  return relays(name) + format_id(reader);
}

std::string relay_manifest(std::string_view name, ManifestId manifest) {
  return of(Table::Relays, name) + "m/" + format_id(manifest);
}

std::string pulls(std::string_view name) {
  return of(Table::Pulls, name);
}

std::string pulls(std::string_view name, RunId run) {
  return pulls(name) + format_id(run) + '/';
}

std::string pulled(std::string_view name, RunId run, SubscriptionId reader) {
  return pulls(name, run) + format_id(reader);
}

std::string readers(std::string_view name) {
  return of(Table::Readers, name);
}

std::string reader(std::string_view name, SubscriptionId reader) {
  return readers(name) + format_id(reader);
}

std::string volume(VolumeId volume) {
  return starting(Table::Volumes, format_id(volume));
}

std::string run_in_pull(std::string_view record_key) {
  return std::string(record_key.substr(record_key.find('\0') + 1, kIdLetters));
}

std::string reader_in(std::string_view record_key) {
  return std::string(
      record_key.substr(record_key.size() - std::min(record_key.size(), kIdLetters)));
}

}  // namespace shardwire::engine::record_keys
