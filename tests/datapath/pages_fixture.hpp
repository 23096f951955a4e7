#pragma once

#include "tests/engine/transport_fixture.hpp"

namespace shardwire::test {

/// Where there are RDMA devices, the transport that pins pages; elsewhere those that do not.
inline std::vector<Way> host_ways() {
  if (rdma_is_promised()) return all_ways();
  return {{"local", "caller"}, {"tcp", "caller"}};
}

class OverHostTransport : public OverTransport {
 public:
  static TransportOptions options_on(const char* device_in_guest) {
    TransportOptions options{.transports = {transport()}};
    if (!device(device_in_guest).empty()) options.devices = {device_in_guest};
    return options;
  }

  Volume make_volume() const { return Volume(registry.address(), {options_on("rxe0")}); }
};

}  // namespace shardwire::test
