#pragma once

#include <cstring>
#include <string>
#include <vector>

#include <flatbuffers/flatbuffers.h>

#include "core/bytes.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "net/wire_generated.h"

namespace shardwire::net {

inline Bytes finished_bytes(const flatbuffers::FlatBufferBuilder& builder) {
  return {builder.GetBufferPointer(), builder.GetBufferPointer() + builder.GetSize()};
}

// Any number of offsets in a message can point at one table, text or list. To keep the memory that
// decoding takes in proportion, all that a thread copies out of the message which it verified last
// is counted, and too much is refused.
void start_decoding(ByteSpan message);
void count_copy(const void* source, std::size_t bytes);
void count_copy_of_table(const void* table, const flatbuffers::TypeTable& type);

/// The root of a message from another process, after every offset in it has been checked. Copy
/// from it with the `read_` functions below.
template <class Table>
const Table& verified(ByteSpan bytes) {
  constexpr flatbuffers::uoffset_t kMaxDepth = 16;
  constexpr std::size_t kSmallestTable = 8;  // With the offset to it.
  if (bytes.size() <= kMaxMessageBytes) {
    flatbuffers::Verifier verifier(bytes.data(), bytes.size(), kMaxDepth,
                                   bytes.size() / kSmallestTable);
    if (verifier.VerifyBuffer<Table>(nullptr)) {
      start_decoding(bytes);
      return *flatbuffers::GetRoot<Table>(bytes.data());
    }
  }
  invalid("a message of {} bytes is damaged", bytes.size());
}

template <class Message>
Bytes encode(const Message& message) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(Message::TableType::Pack(builder, &message));
  return finished_bytes(builder);
}

template <class Message>
Message decode(ByteSpan bytes) {
  using Table = Message::TableType;
  const auto& table = verified<Table>(bytes);
  count_copy_of_table(&table, *Table::MiniReflectTypeTable());
  Message message;
  table.UnPackTo(&message);
  return message;
}

// Any field may be absent, which reads as empty.

inline std::string read_text(const flatbuffers::String* text) {
  if (text == nullptr) return {};
  count_copy(text, text->size());
  return text->str();
}

template <class Number>
std::vector<Number> read_numbers(const flatbuffers::Vector<Number>* numbers) {
  if (numbers == nullptr || numbers->size() == 0) return {};
  count_copy(numbers, numbers->size() * sizeof(Number));
  // The verifier proves only that a vector is aligned to four bytes.
  std::vector<Number> copy(numbers->size());
  std::memcpy(copy.data(), numbers->Data(), copy.size() * sizeof(Number));
  return copy;
}

template <class Table, class Read>
auto read_tables(const flatbuffers::Vector<flatbuffers::Offset<Table>>* tables, Read read) {
  std::vector<decltype(read(std::declval<const Table&>()))> items;
  if (tables == nullptr) return items;
  items.reserve(tables->size());
  for (const Table* table : *tables) items.push_back(read(*table));
  return items;
}

template <class Item, class Write>
auto write_tables(flatbuffers::FlatBufferBuilder& builder, const std::vector<Item>& items,
                  Write write) {
  std::vector<decltype(write(builder, items.front()))> tables;
  tables.reserve(items.size());
  for (const Item& item : items) tables.push_back(write(builder, item));
  return builder.CreateVector(tables);
}

inline wire::FailureT to_wire(const Error& error) {
  return {.code = static_cast<std::uint8_t>(error.code()), .message = error.what()};
}

inline Error from_wire(const wire::FailureT& failure) {
  // A damaged message may hold any number.
  const bool known = failure.code >= 1 && failure.code <= static_cast<int>(ErrorCode::VerifyFailed);
  return {known ? static_cast<ErrorCode>(failure.code) : ErrorCode::System, failure.message};
}

}  // namespace shardwire::net
