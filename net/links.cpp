#include "net/links.hpp"

#include <linux/rtnetlink.h>
#include <sys/socket.h>

#include <algorithm>

#include "core/bytes.hpp"
#include "core/fail.hpp"
#include "core/file_descriptor.hpp"

namespace shardwire::net {
namespace {

template <class Value>
Value leading(ByteSpan bytes) {
  Value value{};
  std::copy_n(bytes.begin(), std::min(sizeof value, bytes.size()),
              reinterpret_cast<std::uint8_t*>(&value));
  return value;
}

/// Takes a message or an attribute of `length` off `bytes`, and returns what follows its header.
ByteSpan take_body(ByteSpan& bytes, std::size_t header, std::size_t length) {
  if (length < header || length > bytes.size()) fail_system("list the network interfaces", EPROTO);
  const ByteSpan body = bytes.subspan(header, length - header);
  bytes = bytes.subspan(std::min<std::size_t>(NLMSG_ALIGN(length), bytes.size()));
  return body;
}

/// Empty if absent.
ByteSpan find_attribute(ByteSpan attributes, int type) {
  while (!attributes.empty()) {
    const auto header = leading<rtattr>(attributes);
    const ByteSpan value = take_body(attributes, sizeof header, header.rta_len);
    if ((header.rta_type & NLA_TYPE_MASK) == type) return value;
  }
  return {};
}

Link read_link(ByteSpan attributes) {
  const ByteSpan kind = find_attribute(find_attribute(attributes, IFLA_LINKINFO), IFLA_INFO_KIND);
  return {.kind = {kind.begin(), std::ranges::find(kind, 0)},
          .master = leading<unsigned>(find_attribute(attributes, IFLA_MASTER))};
}

}  // namespace

std::map<unsigned, Link> list_links() {
  struct Request {
    nlmsghdr header{.nlmsg_len = sizeof(Request),
                    .nlmsg_type = RTM_GETLINK,
                    .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP};
    ifinfomsg filter{};
  } const request;
  const FileDescriptor kernel(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
  if (!kernel || ::send(kernel.get(), &request, sizeof request, 0) < 0) {
    fail_system("list the network interfaces");
  }
  std::map<unsigned, Link> links;
  for (Bytes buffer(64 << 10);;) {
    const ssize_t size = ::recv(kernel.get(), buffer.data(), buffer.size(), 0);
    if (size < 0) fail_system("list the network interfaces");
    for (ByteSpan rest = ByteSpan(buffer).first(size); !rest.empty();) {
      const auto header = leading<nlmsghdr>(rest);
      const ByteSpan body = take_body(rest, sizeof header, header.nlmsg_len);
      if (header.nlmsg_type == NLMSG_DONE) return links;
      if (header.nlmsg_type != RTM_NEWLINK) {
        fail_system("list the network interfaces", -leading<int>(body));
      }
      links[leading<ifinfomsg>(body).ifi_index] = read_link(body.subspan(sizeof(ifinfomsg)));
    }
  }
}

}  // namespace shardwire::net
