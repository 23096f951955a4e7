#include <fmt/core.h>

#include "tools/commands.hpp"
#include "tools/console.hpp"
#include "tools/record.hpp"
#include "tools/signals.hpp"

namespace shardwire::tools {

void execute(const RegistryCommand& command) {
  Registry registry(command.options);
  const MetricsFile metrics(command.metrics,
                            [&] { return registry.metrics({{"address", registry.address()}}); });
  if (command.json) {
    Record().add("address", registry.address()).print();
  } else {
    print(fmt::format("registry ready at {}\n", registry.address()));
  }
  wait_for_stop();
  registry.close();
}

}  // namespace shardwire::tools
