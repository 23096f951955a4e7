// Subscriptions, for C.

#include "capi/groups.hpp"
#include "capi/handles.hpp"
#include "capi/options.hpp"
#include "capi/reports.hpp"
#include "capi/sync.hpp"

struct shardwire_subscription {
  shardwire::Subscription object;
};

namespace shardwire::capi {
namespace {

shardwire_key_type key_type_to_c(const KeyTypes::value_type& entry, Arena& arena) {
  const auto& [key, type] = entry;
  return {.key = key.c_str(),
          .dtype = arena.text(to_string(type.dtype)),
          .dims = type.shape.size(),
          .shape = type.shape.data()};
}

SubscribeOptions subscribe_options(const shardwire_subscribe_options& given) {
  SubscribeOptions chosen{.strict = !given.allow_missing,
                          .reshare = given.reshare,
                          .parts_changed = to_parts_changed(given.parts_changed, given.context),
                          .cast = given.cast};
  if (given.patience != 0) chosen.patience = Seconds(given.patience);
  if (given.staging_bytes != 0) chosen.staging_bytes = given.staging_bytes;
  if (given.on_keys != nullptr) {
    chosen.on_keys = [given](const KeyTypes& keys) {
      Arena arena;
      call_back("on_keys", given.on_keys, given.context, arena.list(keys, key_type_to_c),
                keys.size());
    };
  }
  if (given.on_agreed != nullptr) {
    chosen.on_agreed = [given](const std::vector<std::string>& unread) {
      Arena arena;
      call_back("on_agreed", given.on_agreed, given.context, arena.texts(unread), unread.size());
    };
  }
  if (given.before_write != nullptr) {
    chosen.before_write = [given] { call_back("before_write", given.before_write, given.context); };
  }
  if (given.load != nullptr) {
    chosen.load = [given](const std::vector<Part>& parts) {
      Arena arena;
      call_back("load", given.load, given.context, arena.list(parts, part_to_c), parts.size());
    };
  }
  return chosen;
}

PullOptions pull_options(const shardwire_call_options& given) {
  PullOptions chosen{.read = read_options(given), .newer = given.newer, .whole = given.whole};
  if (given.min_version != 0) chosen.min_version = given.min_version;
  if (given.version != nullptr) chosen.version = *given.version;
  if (given.group != nullptr) chosen.async_group = to_all_gather(read_struct(given.group));
  if (given.poll) {
    if (given.timeout != 0) invalid("give `poll` or `timeout`, not both");
    chosen.read.timeout = Seconds{0};
  }
  return chosen;
}

StageMemory stage_memory(const shardwire_call_options& given) {
  constexpr std::array kNames = {"device", "host", "pinned"};
  return static_cast<StageMemory>(choice_of(given.memory, kNames, "memory"));
}

}  // namespace

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_subscribe(shardwire_client* client, const char* name,
                                     const shardwire_part* parts, size_t count,
                                     const shardwire_subscribe_options* options,
                                     shardwire_subscription** subscription) {
  return guarded([&] {
    auto& result = required(subscription, "subscription");
    Client& reader = required(client, "client").object;
    const shardwire_subscribe_options given = read_struct(options);
    result = new shardwire_subscription{std::visit(
        [&](auto destinations) {
          return reader.subscribe(required_text(name, "name"), std::move(destinations),
                                  subscribe_options(given));
        },
        parts_or_provider(parts, count, given.provide, given.context))};
  });
}

shardwire_status shardwire_pull(shardwire_subscription* subscription,
                                const shardwire_call_options* options, shardwire_report* report) {
  return guarded([&] {
    const ReportOutput result(report);
    Subscription& self = required(subscription, "subscription").object;
    result.fill(self.pull(pull_options(read_struct(options))));
  });
}

shardwire_status shardwire_pull_async(shardwire_subscription* subscription,
                                      const shardwire_call_options* options,
                                      shardwire_transfer** transfer) {
  return guarded([&] {
    auto& result = required(transfer, "transfer");
    Subscription& self = required(subscription, "subscription").object;
    result = new shardwire_transfer{self.pull_async(pull_options(read_struct(options)))};
  });
}

shardwire_status shardwire_stage(shardwire_subscription* subscription,
                                 const shardwire_call_options* options, shardwire_report* report) {
  return guarded([&] {
    const ReportOutput result(report);
    Subscription& self = required(subscription, "subscription").object;
    const shardwire_call_options given = read_struct(options);
    result.fill(self.stage(pull_options(given), stage_memory(given)));
  });
}

shardwire_status shardwire_stage_async(shardwire_subscription* subscription,
                                       const shardwire_call_options* options,
                                       shardwire_transfer** transfer) {
  return guarded([&] {
    auto& result = required(transfer, "transfer");
    Subscription& self = required(subscription, "subscription").object;
    const shardwire_call_options given = read_struct(options);
    result = new shardwire_transfer{self.stage_async(pull_options(given), stage_memory(given))};
  });
}

shardwire_status shardwire_commit(shardwire_subscription* subscription,
                                  const shardwire_call_options* options, uint64_t* version) {
  return guarded([&] {
    Subscription& self = required(subscription, "subscription").object;
    const std::uint64_t committed = self.commit(streams_of(read_struct(options)));
    if (version != nullptr) *version = committed;
  });
}

shardwire_status shardwire_subscription_version(const shardwire_subscription* subscription,
                                                uint64_t* version, bool* has_version) {
  return read_version(version, has_version,
                      [&] { return required(subscription, "subscription").object.version(); });
}

shardwire_status shardwire_subscription_staged_version(const shardwire_subscription* subscription,
                                                       uint64_t* version, bool* has_version) {
  return read_version(version, has_version, [&] {
    return required(subscription, "subscription").object.staged_version();
  });
}

shardwire_status shardwire_subscription_available(const shardwire_subscription* subscription,
                                                  const shardwire_call_options* options,
                                                  uint64_t* version, bool* has_version) {
  return read_version(version, has_version, [&] {
    return required(subscription, "subscription")
        .object.available(timeout_of(read_struct(options)));
  });
}

shardwire_status shardwire_subscription_serves(const shardwire_subscription* subscription,
                                               const void* data, size_t size, bool* serves) {
  return ask_serves(subscription, "subscription", data, size, serves);
}

shardwire_status shardwire_subscription_retract(shardwire_subscription* subscription) {
  return guarded([&] { required(subscription, "subscription").object.retract(); });
}

shardwire_status shardwire_subscription_release(shardwire_subscription* subscription) {
  return guarded([&] { required(subscription, "subscription").object.release(); });
}

shardwire_status shardwire_subscription_explain(const shardwire_subscription* subscription,
                                                shardwire_bytes** text) {
  return guarded([&] {
    auto& result = required(text, "text");
    result = new shardwire_bytes{required(subscription, "subscription").object.explain()};
  });
}

void shardwire_subscription_close(shardwire_subscription* subscription) {
  close_object(subscription);
}

void shardwire_subscription_destroy(shardwire_subscription* subscription) {
  destroy(subscription);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
