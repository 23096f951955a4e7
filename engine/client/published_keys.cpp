#include "engine/client/published_keys.hpp"

#include <utility>

namespace shardwire::engine {

void PublishedKeys::follow(const TrainingRun& run, bool has_parts,
                           const std::function<void(const KeyTypes&)>& choose) {
  if (layout_.lock() == run.layout) return;
  // Keys may have gone with the trainers that have left, and parts for the rest are half a model.
  if (run.lost_ranks && !run.is_of_workers && (keys_ || !has_parts)) return;
  // A pull looks only at the workers that it needs.
  KeyTypes keys = run.is_of_workers && run.id == run_ ? keys_.value_or(KeyTypes{}) : KeyTypes{};
  for (std::string& key : run.keys()) {
    const Located located = run.layout->find(key, RunLayout::EmptyShards::Any);
    const TensorType& type = located.first().type;
    keys.insert_or_assign(std::move(key), KeyType{type.dtype, type.shape});
  }
  if (keys != keys_) {
    keys_.reset();
    layout_.reset();
    choose(keys);
    keys_ = std::move(keys);
  }
  run_ = run.id;
  layout_ = run.layout;
}

}  // namespace shardwire::engine
