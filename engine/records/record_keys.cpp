#include "engine/records/record_keys.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/limits.hpp"

namespace shardwire::engine::record_keys {
namespace {

constexpr std::size_t kIdLetters = 16;

}  // namespace

std::string starting(Table table, std::string_view prefix) {
  return fmt::format("{}/{}", static_cast<char>(table), prefix);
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

PublicationId publication_in(const std::string& record_key) {
  return PublicationId{std::stoull(record_key.substr(record_key.find('\0') + 1), nullptr, 16)};
}

std::string tallies(std::string_view name, const record::MemberT& state) {
  std::string key =
      fmt::format("{}{}/{}", of(Table::Tallies, name), format_id(state.run), state.latest);
  for (const std::uint64_t version : state.offered) key += fmt::format(",{}", version);
  return key + '/';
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

std::string run_in_pull(std::string_view record_key) {
  return std::string(record_key.substr(record_key.find('\0') + 1, kIdLetters));
}

std::string reader_in(std::string_view record_key) {
  return std::string(
      record_key.substr(record_key.size() - std::min(record_key.size(), kIdLetters)));
}

}  // namespace shardwire::engine::record_keys
