#include "shardwire/client.hpp"
#include "tools/cli/console.hpp"
#include "tools/commands/commands.hpp"
#include "tools/commands/survey_output.hpp"

namespace shardwire::tools {

void execute(const ListCommand& command) {
  // No tensor is read, so no device needs opening.
  Client client(command.registry, {.transport = {.transports = {"tcp"}}});
  const bool chosen = !command.sections.empty();
  if (command.json && !chosen) {
    // Scripts take each line for a key unless they have asked for more.
    print_records({.keys = client.list(command.prefix)}, {Section::Keys});
    return;
  }
  const Sections sections = chosen ? command.sections : parse_sections("all");
  const Survey survey = client.survey(command.prefix, {.keys = sections.contains(Section::Keys)});
  if (command.json) {
    print_records(survey, sections);
  } else {
    print(format_tables(survey, sections, !chosen));
  }
}

}  // namespace shardwire::tools
