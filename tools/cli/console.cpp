#include "tools/cli/console.hpp"

#include <cmath>
#include <cstdio>

#include "core/fail.hpp"
#include "core/printable.hpp"

namespace shardwire::tools {

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_system("write to standard output");
  }
}

void complain(std::string_view message) {
  std::fputs(fmt::format("shardwire: {}\n", printable(message)).c_str(), stderr);
}

std::string counted(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_time(Seconds time) {
  if (time.count() < 1e-3) return fmt::format("{:.0f} us", time.count() * 1e6);
  if (time.count() < 1) return fmt::format("{:.1f} ms", time.count() * 1e3);
  return fmt::format("{:.2f} s", time.count());
}

std::string format_bar(std::uint64_t part, std::uint64_t whole, int width) {
  const double fraction = part >= whole ? 1 : static_cast<double>(part) / whole;
  const long filled = std::lround(fraction * width);
  std::string bar;
  for (int cell = 0; cell < width; ++cell) bar += cell < filled ? "█" : "░";
  return bar;
}

}  // namespace shardwire::tools
