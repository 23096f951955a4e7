#include "tools/synthetic/codec.hpp"

#include <boost/describe.hpp>
#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>

#include "core/fail.hpp"

// Boost.JSON looks for each type's conversion in that type's namespace.
// NOLINTBEGIN(misc-use-internal-linkage)
namespace shardwire {

BOOST_DESCRIBE_STRUCT(TransportOptions, (), (transports, devices, token))

void tag_invoke(boost::json::value_from_tag, boost::json::value& out, DType dtype) {
  out = to_string(dtype);
}

DType tag_invoke(boost::json::value_to_tag<DType>, const boost::json::value& name) {
  return parse_dtype(name.as_string());
}

namespace layout {

void tag_invoke(boost::json::value_from_tag, boost::json::value& out, const MeshLayout& mesh) {
  out = to_string(mesh);
}

MeshLayout tag_invoke(boost::json::value_to_tag<MeshLayout>, const boost::json::value& text) {
  return MeshLayout::parse(text.as_string());
}

}  // namespace layout
}  // namespace shardwire
// NOLINTEND(misc-use-internal-linkage)

namespace shardwire::tools {

BOOST_DESCRIBE_ENUM(SourceMemory, Volume, Caller, Cuda)
BOOST_DESCRIBE_STRUCT(TensorSpec, (), (name, dtype, shape))
BOOST_DESCRIBE_STRUCT(SyntheticVolumeJob, (),
                      (model, layout, transport, memory, gpu, serves_plain_streams, registry, rank))
BOOST_DESCRIBE_STRUCT(VolumeFacts, (),
                      (register_nanoseconds, plain_address, pid, shards_address, nonce_address,
                       nonce))
BOOST_DESCRIBE_STRUCT(ClusterFacts, (), (registry, host, volumes))

template <class Message>
std::string encode(const Message& message) {
  return boost::json::serialize(boost::json::value_from(message));
}

template <class Message>
Message decode(std::string_view text) {
  boost::json::parse_options options;
  options.allow_invalid_utf8 = true;  // A token may hold any bytes.
  try {
    return boost::json::value_to<Message>(boost::json::parse(text, {}, options));
  } catch (const std::exception&) {
    invalid("the job is malformed; only `demo` and `bench` of the same release can write one");
  }
}

template std::string encode(const SyntheticVolumeJob&);
template std::string encode(const VolumeFacts&);
template std::string encode(const ClusterFacts&);
template SyntheticVolumeJob decode(std::string_view);
template VolumeFacts decode(std::string_view);
template ClusterFacts decode(std::string_view);

}  // namespace shardwire::tools
