#include "capi/groups.hpp"

#include "core/limits.hpp"

namespace shardwire::capi {
namespace {

using Numbers = std::vector<std::int64_t>;

PendingAllGather gather_now(const shardwire_group& group, const Numbers& mine) {
  Numbers all(mine.size() * group.size);
  call_back("all_gather", group.all_gather, group.context, mine.data(), mine.size(), all.data());
  return [all = std::move(all)] { return all; };
}

PendingAllGather start_gathering(const shardwire_group& group, const Numbers& mine) {
  void* started = nullptr;
  call_back("start_all_gather", group.start_all_gather, group.context, mine.data(), mine.size(),
            &started);
  const std::shared_ptr<void> pending(
      started, [group](void* dropped) { group.drop_all_gather(group.context, dropped); });
  return [group, pending, count = mine.size()]() -> std::optional<Numbers> {
    Numbers all(count * group.size);
    bool done = false;
    call_back("test_all_gather", group.test_all_gather, group.context, pending.get(), all.data(),
              &done);
    if (!done) return {};
    return all;
  };
}

}  // namespace

AllReduceMax to_all_reduce_max(const shardwire_group& group) {
  required(group.all_reduce_max, "all_reduce_max");
  return [group](std::span<std::int32_t> numbers) {
    call_back("all_reduce_max", group.all_reduce_max, group.context, numbers.data(),
              numbers.size());
  };
}

AsyncAllGather to_all_gather(const shardwire_group& group) {
  if (group.size == 0 || group.size > kMaxWorldSize) {
    invalid("a group's `size` must be from 1 to {}, not {}", kMaxWorldSize, group.size);
  }
  if (group.start_all_gather == nullptr) {
    required(group.all_gather, "all_gather");
    return [group](const Numbers& mine) { return gather_now(group, mine); };
  }
  required(group.test_all_gather, "test_all_gather");
  required(group.drop_all_gather, "drop_all_gather");
  return [group](const Numbers& mine) { return start_gathering(group, mine); };
}

}  // namespace shardwire::capi
