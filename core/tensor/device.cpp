#include "shardwire/device.hpp"

#include <charconv>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace shardwire {

Device Device::parse(std::string_view text) {
  const std::string name = lowercase(trim(text));
  if (name == "cpu") return {};
  if (name == "cuda") return cuda();
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    const char* end = name.data() + name.size();
    Device device;
    const auto result = std::from_chars(name.data() + kPrefix.size(), end, device.cuda_index);
    if (result.ptr == end && device.is_gpu()) return device;
  }
  invalid("the device '{}' is unknown; use cpu, cuda or cuda:N", text);
}

std::string to_string(Device device) {
  return device.is_gpu() ? fmt::format("cuda:{}", device.cuda_index) : "cpu";
}

}  // namespace shardwire
