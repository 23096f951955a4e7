#pragma once

#include <string>
#include <string_view>
#include <vector>

// Keys as PyTorch makes them: the path of a module, a dot, and the name of one of its tensors.
namespace shardwire::engine {

/// All before the last dot.
std::string_view layer_of(std::string_view key);

/// The key without the steps that wrappers add to a path, such as DDP's "module." and
/// torch.compile's "_orig_mod.".
std::string unwrapped(std::string_view key);
bool is_wrapped(std::string_view key);

/// Whether a key or shell pattern, as in `dtype_overrides`, applies to `key`, wrapped or not.
bool override_matches(const std::string& pattern, const std::string& key);

/// "; the nearest are 'a', 'b'", by edit distance. Empty if there are no names.
std::string describe_nearest(std::string_view wanted, const std::vector<std::string>& names);

}  // namespace shardwire::engine
