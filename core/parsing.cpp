#include "core/parsing.hpp"

namespace shardwire {

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  while (true) {
    const std::size_t end = text.find_first_of(separators);
    pieces.push_back(trim(text.substr(0, end)));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + 1);
  }
}

std::string_view unbracket(std::string_view text) {
  text = trim(text);
  if ((text.starts_with('[') && text.ends_with(']')) ||
      (text.starts_with('(') && text.ends_with(')'))) {
    text = trim(text.substr(1, text.size() - 2));
  }
  if (text.ends_with(',')) text.remove_suffix(1);
  return text;
}

std::optional<Shape> to_shape(std::string_view text) {
  constexpr std::string_view kTorchSize = "torch.Size";
  text = trim(text);
  if (text.starts_with(kTorchSize)) text = unbracket(text.substr(kTorchSize.size()));
  text = unbracket(text);
  const bool commas = text.find(',') != std::string_view::npos;
  Shape shape;
  for (const std::string_view piece : split(text, commas ? "," : "xX")) {
    const auto size = to_number<std::int64_t>(piece);
    if (!size || *size < 0 || (commas && piece.size() > 1 && piece.front() == '0')) {
      return std::nullopt;
    }
    shape.push_back(*size);
  }
  return shape;
}

}  // namespace shardwire
