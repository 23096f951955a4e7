#include "datapath/memory/address_space.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "core/fail.hpp"

namespace shardwire::datapath {
namespace {

/// What the kernel calls anonymous memory that is shared or has huge pages, and volume memory.
constexpr std::array<std::string_view, 3> kUntruncatable = {"/dev/zero", "/anon_hugepage",
                                                            "/memfd:shardwire"};

// A line of /proc/self/maps is "BEGIN-END RIGHTS OFFSET DEVICE INODE PATH".

AddressRange range_in(std::string_view line) {
  AddressRange range;
  const std::string_view end = line.substr(line.find('-') + 1);
  std::from_chars(line.data(), line.data() + line.size(), range.begin, 16);
  std::from_chars(end.data(), end.data() + end.size(), range.end, 16);
  return range;
}

void check_anonymous(const std::string& line) {
  std::istringstream fields(line);
  std::string skipped;
  std::string inode;
  std::string path;
  fields >> skipped >> skipped >> skipped >> skipped >> inode >> path;
  if (inode == "0" || std::ranges::count(kUntruncatable, path) > 0) return;
  fail(ErrorCode::Unsupported, "it maps the file {}", path);
}

}  // namespace

std::vector<AddressRange> anonymous_mappings_of(std::span<const AddressRange> ranges) {
  std::ifstream maps("/proc/self/maps");
  if (!maps) fail_system("read /proc/self/maps");
  std::vector<AddressRange> mappings;
  AddressRange mapping;
  std::string line;
  for (const AddressRange& range : ranges) {
    for (auto next = std::max(range.begin, mapping.end); next < range.end; next = mapping.end) {
      while (mapping.end <= next && std::getline(maps, line)) mapping = range_in(line);
      if (next < mapping.begin || next >= mapping.end) {
        fail(ErrorCode::Unsupported, "nothing is mapped at {:#x}", next);
      }
      check_anonymous(line);
      mappings.push_back(mapping);
    }
  }
  return mappings;
}

}  // namespace shardwire::datapath
