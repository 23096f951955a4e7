#include "registry/codec.hpp"

#include <algorithm>

#include "net/rpc/message.hpp"

namespace shardwire::registry {
namespace {

using flatbuffers::FlatBufferBuilder;
using std::chrono::milliseconds;

constexpr std::uint64_t kLongestWaitMs = 3'600'000;
/// A restored record lifts the registry's revision to its own, which must leave room to rise.
constexpr std::uint64_t kHighestRevision = UINT64_MAX / 2;

auto write_record(FlatBufferBuilder& builder, const Record& record) {
  const auto key = builder.CreateString(record.key);
  return wire::CreateRecord(builder, key, builder.CreateVector(record.value), record.durable,
                            static_cast<std::uint8_t>(record.keeper), record.revision);
}

Record read_record(const wire::Record& record) {
  return {net::read_text(record.key()), net::read_numbers(record.value()), record.durable(),
          static_cast<Keeper>(record.keeper()), record.revision()};
}

Record read_write(const wire::Record& record) {
  if (record.revision() > kHighestRevision) {
    invalid("no registry has reached the revision {}", record.revision());
  }
  return read_record(record);
}

auto write_range(FlatBufferBuilder& builder, const Range& range) {
  return wire::CreateKeyRange(builder, builder.CreateString(range.key), range.prefix,
                              range.revision, range.known_count, range.count_only);
}

Range read_range(const wire::KeyRange& range) {
  return {net::read_text(range.key()), range.prefix(), range.revision(), range.known_count(),
          range.count_only()};
}

auto write_range_result(FlatBufferBuilder& builder, const RangeResult& range) {
  return wire::CreateRangeResult(builder, net::write_tables(builder, range.records, write_record),
                                 range.count, range.revision);
}

RangeResult read_range_result(const wire::RangeResult& range) {
  return {net::read_tables(range.records(), read_record), range.count(), range.revision()};
}

}  // namespace

Bytes encode(const Transaction& transaction, const wire::PresenceT* presence) {
  FlatBufferBuilder builder;
  const auto conditions = net::write_tables(builder, transaction.conditions, write_range);
  const auto erases = net::write_tables(builder, transaction.erases, write_range);
  const auto writes = net::write_tables(builder, transaction.writes, write_record);
  const auto reads = net::write_tables(builder, transaction.reads, write_range);
  const auto present = presence != nullptr ? wire::Presence::Pack(builder, presence) : 0;
  builder.Finish(wire::CreateTransaction(builder, conditions, erases, writes, reads,
                                         transaction.epoch,
                                         std::chrono::ceil<milliseconds>(transaction.wait).count(),
                                         transaction.urgent, present, transaction.wait_id));
  return net::finished_bytes(builder);
}

Bytes encode(const Result& result, bool resumed) {
  FlatBufferBuilder builder;
  const auto ranges = net::write_tables(builder, result.ranges, write_range_result);
  builder.Finish(wire::CreateTransactionResult(builder, result.committed, result.revision,
                                               result.epoch, ranges, resumed));
  return net::finished_bytes(builder);
}

Transaction decode(const wire::Transaction& message) {
  return {.conditions = net::read_tables(message.conditions(), read_range),
          .erases = net::read_tables(message.erases(), read_range),
          .writes = net::read_tables(message.writes(), read_write),
          .reads = net::read_tables(message.reads(), read_range),
          .epoch = message.epoch(),
          .wait = milliseconds(std::min(message.wait_ms(), kLongestWaitMs)),
          .urgent = message.urgent(),
          .wait_id = message.wait_id()};
}

Result decode_result(ByteSpan bytes) {
  const auto& message = net::verified<wire::TransactionResult>(bytes);
  return {message.committed(), message.revision(), message.epoch(),
          net::read_tables(message.ranges(), read_range_result)};
}

}  // namespace shardwire::registry
