#include "engine/names.hpp"

#include "core/fail.hpp"
#include "core/limits.hpp"

namespace shardwire::engine::names {
namespace {

std::string closed(std::string_view table, std::string_view name) {
  return fmt::format("{}/{}{}", table, name, '\0');
}

std::string hex(std::uint64_t number) {
  return fmt::format("{:016x}", number);
}

}  // namespace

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

std::string puts_starting(std::string_view prefix) {
  return fmt::format("k/{}", prefix);
}

std::string puts_of(std::string_view key) {
  return closed("k", key);
}

std::string put(std::string_view key, std::uint64_t publication) {
  return puts_of(key) + hex(publication);
}

std::uint64_t publication_in(const std::string& record_key) {
  return std::stoull(record_key.substr(record_key.find('\0') + 1), nullptr, 16);
}

std::string shares_starting(std::string_view prefix) {
  return fmt::format("s/{}", prefix);
}

std::string share(std::string_view name) {
  return closed("s", name);
}

std::string completed(std::string_view name) {
  return share(name) + 'c';
}

std::string members(std::string_view name) {
  return share(name) + "r/";
}

std::string run(std::string_view name, std::uint64_t run) {
  return members(name) + hex(run) + '/';
}

std::string manifests(std::string_view name, std::uint64_t run) {
  return names::run(name, run) + "m/";
}

std::string manifest(std::string_view name, std::uint64_t run, std::uint64_t member) {
  return manifests(name, run) + hex(member);
}

std::string states(std::string_view name, std::uint64_t run) {
  return names::run(name, run) + "s/";
}

std::string state(std::string_view name, std::uint64_t run, std::uint64_t member) {
  return states(name, run) + hex(member);
}

ShareRecord kind_of(std::string_view record_key) {
  const std::string_view rest = record_key.substr(record_key.find('\0') + 1);
  if (rest == "c") return ShareRecord::Completed;
  if (rest.starts_with("r/") && rest.find("/m/") != std::string_view::npos)
    return ShareRecord::Manifest;
  if (rest.starts_with("r/") && rest.find("/s/") != std::string_view::npos)
    return ShareRecord::State;
  return ShareRecord::OfALaterRelease;
}

std::string newest_run(std::string_view name) {
  return closed("r", name);
}

std::string run_size(std::string_view name, std::uint64_t run) {
  return newest_run(name) + "n/" + hex(run);
}

std::string claims(std::string_view name) {
  return newest_run(name) + "c/";
}

std::string claim(std::string_view name, std::int64_t rank) {
  return claims(name) + hex(rank);
}

std::string relays(std::string_view name) {
  return closed("f", name) + "s/";
}

std::string relay(std::string_view name, std::uint64_t reader) {
  return relays(name) + hex(reader);
}

std::string relay_manifest(std::string_view name, std::uint64_t manifest) {
  return closed("f", name) + "m/" + hex(manifest);
}

std::string pulls(std::string_view name) {
  return closed("p", name);
}

std::string pulls(std::string_view name, std::uint64_t run) {
  return pulls(name) + hex(run) + '/';
}

std::string pulled(std::string_view name, std::uint64_t run, std::uint64_t reader) {
  return pulls(name, run) + hex(reader);
}

}  // namespace shardwire::engine::names
