#include <fmt/core.h>

#include "tools/cli/console.hpp"
#include "tools/cli/record.hpp"
#include "tools/cli/signals.hpp"
#include "tools/commands/commands.hpp"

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
