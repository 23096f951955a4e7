// Shares, for C.

#include "capi/groups.hpp"
#include "capi/handles.hpp"
#include "capi/options.hpp"
#include "capi/sync.hpp"

struct shardwire_share {
  shardwire::Share object;
};

namespace shardwire::capi {
namespace {

BlockFP8 to_block_fp8(const shardwire_block_fp8& given) {
  constexpr std::array kScales = {"float32", "ue8m0"};
  BlockFP8 chosen;
  chosen.keys = texts_of(given.keys);
  chosen.exclude = texts_of(given.exclude);
  if (given.block_rows != 0) chosen.block[0] = given.block_rows;
  if (given.block_columns != 0) chosen.block[1] = given.block_columns;
  if (given.eps != 0) chosen.eps = static_cast<float>(given.eps);
  chosen.scale = static_cast<BlockFP8::Scale>(choice_of(given.scale, kScales, "scale"));
  return chosen;
}

ShareOptions share_options(const shardwire_share_options& given) {
  ShareOptions chosen{.rank = given.rank,
                      .copy = given.copy,
                      .run = optional_text(given.run),
                      .digest = given.digest,
                      .replace = given.replace,
                      .job = optional_text(given.job),
                      .parts_changed = to_parts_changed(given.parts_changed, given.context),
                      .delta = given.delta};
  if (given.world_size != 0) chosen.world_size = given.world_size;
  if (given.dtype != nullptr) chosen.dtype = parse_dtype(given.dtype);
  for (const auto& [key, dtype] : pairs_of(given.dtype_overrides, "override")) {
    chosen.dtype_overrides[key] = dtype.empty() ? std::nullopt : std::optional(parse_dtype(dtype));
  }
  if (given.patience != 0) chosen.patience = Seconds(given.patience);
  if (given.max_snapshots != 0) chosen.max_snapshots = given.max_snapshots;
  if (given.quantize != nullptr) chosen.quantize = to_block_fp8(read_struct(given.quantize));
  if (given.group != nullptr) chosen.group = to_all_reduce_max(read_struct(given.group));
  return chosen;
}

}  // namespace

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_share_create(shardwire_volume* volume, const char* name,
                                        const shardwire_part* parts, size_t count,
                                        const shardwire_share_options* options,
                                        shardwire_share** share) {
  return guarded([&] {
    auto& result = required(share, "share");
    Volume& owner = required(volume, "volume").object;
    const shardwire_share_options given = read_struct(options);
    result = new shardwire_share{std::visit(
        [&](auto source) {
          return owner.share(required_text(name, "name"), std::move(source), share_options(given));
        },
        parts_or_provider(parts, count, given.provide, given.context))};
  });
}

shardwire_status shardwire_share_publish(shardwire_share* share, uint64_t version,
                                         const shardwire_call_options* options) {
  return guarded(
      [&] { required(share, "share").object.publish(version, streams_of(read_struct(options))); });
}

shardwire_status shardwire_share_retract(shardwire_share* share) {
  return guarded([&] { required(share, "share").object.retract(); });
}

shardwire_status shardwire_share_restore(shardwire_share* share,
                                         const shardwire_call_options* options, bool* restored) {
  return guarded([&] {
    bool& result = required(restored, "restored");
    result = required(share, "share").object.restore(streams_of(read_struct(options)));
  });
}

shardwire_status shardwire_share_update(shardwire_share* share, uint64_t version,
                                        shardwire_status (*body)(void* context), void* context,
                                        const shardwire_call_options* options) {
  return guarded([&] {
    Share& self = required(share, "share").object;
    required(body, "body");
    self.update(
        version, [&] { call_back("body", body, context); }, streams_of(read_struct(options)));
  });
}

shardwire_status shardwire_share_check_version(const shardwire_share* share, uint64_t version) {
  return guarded([&] { required(share, "share").object.check_version(version); });
}

shardwire_status shardwire_share_wait_pulled(shardwire_share* share, int64_t readers,
                                             const shardwire_call_options* options) {
  return guarded([&] {
    Share& self = required(share, "share").object;
    const shardwire_call_options given = read_struct(options);
    if (given.version != nullptr) {
      self.wait_pulled(readers, *given.version, timeout_of(given));
    } else {
      self.wait_pulled(readers, timeout_of(given));
    }
  });
}

shardwire_status shardwire_share_version(const shardwire_share* share, uint64_t* version,
                                         bool* has_version) {
  return read_version(version, has_version,
                      [&] { return required(share, "share").object.version(); });
}

shardwire_status shardwire_share_serves(const shardwire_share* share, const void* data, size_t size,
                                        bool* serves) {
  return ask_serves(share, "share", data, size, serves);
}

shardwire_status shardwire_share_release(shardwire_share* share) {
  return guarded([&] { required(share, "share").object.release(); });
}

void shardwire_share_close(shardwire_share* share) {
  close_object(share);
}

void shardwire_share_destroy(shardwire_share* share) {
  destroy(share);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
