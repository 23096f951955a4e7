#include "registry/shared_value.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include <openssl/sha.h>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/text.hpp"

namespace shardwire::registry {
namespace {

constexpr std::string_view kWhole = "d/w/";

std::string uses_of(const std::string& digest) {
  return "d/u/" + digest + '/';
}

std::string pieces_of(const std::string& digest) {
  return "d/v/" + digest + '/';
}

std::string whole(const std::string& digest) {
  return std::string(kWhole) + digest;
}

Transaction erase_if_unused(const std::string& digest) {
  return {.conditions = {{uses_of(digest)}},
          .erases = {{whole(digest), false}, {pieces_of(digest)}}};
}

}  // namespace

std::string digest_of(ByteSpan value) {
  std::array<std::uint8_t, SHA256_DIGEST_LENGTH> digest{};
  if (SHA256(value.data(), value.size(), digest.data()) == nullptr) {
    fail(ErrorCode::System, "OpenSSL cannot compute SHA-256");
  }
  std::string text;
  for (const std::uint8_t byte : digest) text += fmt::format("{:02x}", byte);
  return text;
}

SharedValue::SharedValue(std::shared_ptr<Directory> directory, ByteSpan value)
    : directory_(std::move(directory)),
      digest_(digest_of(value)),
      use_(uses_of(digest_) + format_id(random_id())) {
  std::vector<Record> records;
  for (std::size_t at = 0; at < value.size(); at += kLongestDurableValue) {
    const ByteSpan piece = value.subspan(at, std::min(kLongestDurableValue, value.size() - at));
    records.push_back(
        {pieces_of(digest_) + format_id(at), {piece.begin(), piece.end()}, true, Keeper::Nobody});
  }
  records.push_back({whole(digest_), {}, true, Keeper::Nobody});
  const Record use{.key = use_, .needs = std::make_shared<const std::vector<Record>>(records)};
  // First, so that nobody erases what is found to be there.
  directory_->post({.writes = {use}});
  // With the use again, so that all is written anew if this is lost.
  records.push_back(use);
  directory_->post({.conditions = {{whole(digest_), false}}, .writes = std::move(records)});
}

SharedValue::~SharedValue() {
  directory_->post({.erases = {{use_, false}}});
  directory_->post(erase_if_unused(digest_));
}

std::map<std::string, Bytes> read_shared_values(Directory& directory,
                                                const std::set<std::string>& digests,
                                                const Deadline& deadline) {
  Transaction reading;
  for (const std::string& digest : digests) reading.reads.push_back({pieces_of(digest)});
  const Result result = directory.transact(std::move(reading), deadline);
  std::map<std::string, Bytes> values;
  auto range = result.ranges.begin();
  for (const std::string& digest : digests) {
    Bytes value;
    for (const Record& piece : (range++)->records) {
      value.insert(value.end(), piece.value.begin(), piece.value.end());
    }
    if (digest_of(value) == digest) values.emplace(digest, std::move(value));
  }
  return values;
}

void sweep_shared_values(Directory& directory, const Deadline& deadline) {
  const Result result = directory.transact({.reads = {{std::string(kWhole)}}}, deadline);
  for (const Record& record : result.ranges.front().records) {
    directory.post(erase_if_unused(record.key.substr(kWhole.size())));
  }
}

}  // namespace shardwire::registry
