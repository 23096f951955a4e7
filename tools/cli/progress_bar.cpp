#include "tools/cli/progress_bar.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "core/text.hpp"
#include "tools/cli/console.hpp"

namespace shardwire::tools {
namespace {

constexpr std::chrono::milliseconds kRedrawPeriod{100};
constexpr int kWidth = 30;
constexpr const char* kEraseLine = "\r\x1b[K";

bool on_terminal() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

}  // namespace

ProgressBar::ProgressBar(std::string label) : label_(std::move(label)), visible_(on_terminal()) {}

ProgressBar::~ProgressBar() {
  if (visible_) std::fputs(kEraseLine, stderr);
}

void ProgressBar::update(std::uint64_t done_bytes, std::uint64_t total_bytes) {
  if (!visible_ || Clock::now() < next_draw_) return;
  next_draw_ = Clock::now() + kRedrawPeriod;
  const std::string line = fmt::format("{}{} {} {} of {}", kEraseLine, label_,
                                       format_bar(done_bytes, total_bytes, kWidth),
                                       format_bytes(done_bytes), format_bytes(total_bytes));
  std::fputs(line.c_str(), stderr);
}

std::function<void(std::uint64_t, std::uint64_t)> ProgressBar::callback() {
  return std::bind_front(&ProgressBar::update, this);
}

}  // namespace shardwire::tools
