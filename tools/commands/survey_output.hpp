#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "shardwire/survey.hpp"

namespace shardwire::tools {

enum class Section : std::uint8_t { Models, Missing, Readers, Volumes, Keys };
using Sections = std::set<Section>;

/// "models,readers", or "all".
Sections parse_sections(std::string_view text);

/// One JSON object a line, with nothing left out.
void print_records(const Survey& survey, const Sections& sections);
/// `brief` keeps a few rows of each table, and those that need attention come first.
std::string format_tables(const Survey& survey, const Sections& sections, bool brief);

}  // namespace shardwire::tools
