#include "tools/synthetic/codec.hpp"

#include <iomanip>
#include <sstream>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "tools/cli/argument_values.hpp"

namespace shardwire::tools {
namespace {

[[noreturn]] void fail_malformed() {
  invalid("the job is malformed; only `demo` and `bench` of the same release can write one");
}

struct FieldWriter {
  std::ostream& out;

  void operator()(const std::string& text) const { out << std::quoted(text) << ' '; }
  void operator()(std::integral auto number) const { out << number << ' '; }
  template <class Value, class Parser>
  void by_name(const Value& value, Parser) const {
    (*this)(std::string(to_string(value)));
  }
};

struct FieldReader {
  std::istream& in;

  void operator()(std::string& text) const {
    if (!(in >> std::quoted(text))) fail_malformed();
  }
  void operator()(std::integral auto& number) const {
    if (!(in >> number)) fail_malformed();
  }
  template <class Value, class Parser>
  void by_name(Value& value, Parser parse) const {
    std::string name;
    (*this)(name);
    value = parse(name);
  }
};

// Each field is passed to `codec`, so that writing and reading cannot disagree on the order.

void visit_list(auto& items, const auto& codec, const auto& visit_item) {
  std::size_t size = items.size();
  codec(size);
  if (size > kMaxWorldSize) fail_malformed();
  items.resize(size);
  for (auto& item : items) visit_item(item);
}

void visit_fields(SyntheticVolumeJob& job, const auto& codec) {
  codec.by_name(job.layout, layout::MeshLayout::parse);
  visit_list(job.model, codec, [&](TensorSpec& tensor) {
    codec(tensor.name);
    codec.by_name(tensor.dtype, parse_dtype);
    visit_list(tensor.shape, codec, codec);
  });
  visit_list(job.transport.transports, codec, codec);
  visit_list(job.transport.devices, codec, codec);
  codec(job.transport.token);
  codec.by_name(job.memory, parse_memory);
  codec(job.gpu);
  codec(job.serves_plain_streams);
  codec(job.registry);
  codec(job.rank);
}

void visit_fields(VolumeFacts& facts, const auto& codec) {
  codec(facts.register_nanoseconds);
  codec(facts.plain_address);
  codec(facts.pid);
  codec(facts.shards_address);
  codec(facts.mark_address);
  codec(facts.mark);
}

void visit_fields(ClusterFacts& facts, const auto& codec) {
  codec(facts.registry);
  codec(facts.host);
  visit_list(facts.volumes, codec, [&](VolumeFacts& volume) { visit_fields(volume, codec); });
}

}  // namespace

template <class Message>
std::string encode(Message message) {
  std::ostringstream out;
  visit_fields(message, FieldWriter{out});
  return out.str();
}

template <class Message>
Message decode(std::istream& in) {
  Message message;
  visit_fields(message, FieldReader{in});
  return message;
}

template std::string encode(SyntheticVolumeJob);
template std::string encode(VolumeFacts);
template std::string encode(ClusterFacts);
template SyntheticVolumeJob decode(std::istream&);
template VolumeFacts decode(std::istream&);
template ClusterFacts decode(std::istream&);

}  // namespace shardwire::tools
