// All that a peer or the registry can send, each piece through the code that checks and uses it.

#include "tests/fuzz/message_cases.hpp"

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace fuzz = shardwire::fuzz;
  static const fuzz::Cases cases = [] {
    fuzz::Cases all = fuzz::connection_cases();
    all.merge(fuzz::transport_cases());
    all.merge(fuzz::registry_cases());
    return all;
  }();
  return fuzz::run_case(cases, fuzz::as_text(data, size));
}
