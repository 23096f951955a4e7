#include "endpoint/descriptor.hpp"

#include <cstring>

#include "core/checked.hpp"
#include "core/random.hpp"
#include "net/address.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::endpoint {
namespace {

constexpr std::string_view kMagic = "SWRD";
constexpr std::size_t kChecksumBytes = sizeof(std::uint64_t);

std::string checksum_of(std::string_view bytes) {
  const std::uint64_t sum = mix_bytes(bytes.size(), bytes);
  std::string text(kChecksumBytes, '\0');
  std::memcpy(text.data(), &sum, sizeof sum);
  return text;
}

}  // namespace

void Descriptor::check_writable() const {
  if (writable) return;
  invalid("a region of the endpoint at {} is read-only; its owner must register it as writable",
          address);
}

datapath::PeerAddress only_peer(const Remotes& remotes, const datapath::PeerAddress& self,
                                std::string_view user) {
  datapath::PeerAddress peer = remotes.front()->peer();
  for (const auto& remote : remotes) {
    if (remote->owner == peer.id) continue;
    invalid("a {} has regions of the endpoints at {} and {}; prepare one for each", user,
            peer.address, remote->address);
  }
  if (peer.host != self.host && net::HostPort::parse(peer.address).is_loopback()) {
    fail(ErrorCode::PeerLost,
         "the endpoint at {} listens on another host's loopback; give it a `listen` address that "
         "this host can reach",
         peer.address);
  }
  return peer;
}

std::string wrap_descriptor(ByteSpan body) {
  std::string bytes(kMagic);
  bytes.append(body.begin(), body.end());
  return bytes + checksum_of(bytes);
}

std::string encode_descriptor(const Descriptor& descriptor) {
  return wrap_descriptor(net::encode<messages::DescriptorT>(descriptor));
}

Descriptor parse_descriptor(std::string_view bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < kMagic.size() + kChecksumBytes) {
    invalid("these {} bytes are not a descriptor; pass what a region's descriptor() returned",
            bytes.size());
  }
  const std::string_view summed = bytes.substr(0, bytes.size() - kChecksumBytes);
  if (!bytes.ends_with(checksum_of(summed))) {
    invalid("a descriptor of {} bytes is damaged or cut short; have its owner send it again",
            bytes.size());
  }
  // The copy is aligned, as the verifier demands.
  const auto message =
      net::decode<messages::DescriptorT>(Bytes(summed.begin() + kMagic.size(), summed.end()));
  if (message.offset < 0 || message.size < 0 || message.word_offset < 0 ||
      message.room_offset < 0) {
    invalid("a descriptor is damaged: it has a negative size or offset");
  }
  checked_add(message.offset, message.size);
  checked_add(message.word_offset, sizeof message.id);
  checked_add(message.room_offset, sizeof message.id);
  net::HostPort::parse(message.address);
  return {message};
}

}  // namespace shardwire::endpoint
