#include "datapath/transfer/routing.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

namespace shardwire::datapath {
namespace {

using Item = ReadList::Item;
using transport::LinkModel;

/// Importing a region takes about 300 bytes at each end, and a message when it is withdrawn.
constexpr std::int64_t kBytesWorthAnImport = 16 * kKiB;
constexpr std::size_t kFewImports = 64;
constexpr std::uint16_t kRefused = UINT16_MAX;
constexpr Route kDeltaRoute{
    .method = Method::Pack, .staged = true, .owner_slot = true, .delta = true};

void check_method(const LinkModel& model, Method method) {
  if (model.readable || method == Method::Auto || method == Method::Pack) return;
  fail(ErrorCode::Unsupported, "{}, so the method cannot be {}; use auto or pack{}",
       model.stages_gpu ? "only the owner can bring its GPU memory this way"
                        : "this process may not read the owner's memory",
       to_string(method), model.stages_gpu ? "" : ", or publish from Volume.empty");
}

Device device_of(const Destination& destination) {
  return destination.region ? destination.region->device() : Device{};
}

/// In a delta: it has no base, and its bytes need not leave the GPUs.
bool is_read_whole(const Destination& destination) {
  return destination.is_reused && device_of(destination).is_gpu();
}

/// Gives each item a number in three passes: of its link model, of its route, and of its way.
class Router {
 public:
  Router(const ReadList& list, std::span<Item> items, Link& link, const RoutingRules& rules)
      : list_(list), items_(items), link_(link), rules_(rules), numbers_(items.size(), kRefused) {}

  void find_models(std::span<const RegionId> regions, std::span<const Import> imports,
                   const Deadline& deadline) {
    LinkModel unimported = *transport_named(link_.transport->name()).model;
    unimported.readable = false;
    std::size_t next = 0;
    for (std::size_t i = 0; i < items_.size(); ++i) {
      const Item& item = items_[i];
      while (next < regions.size() && regions[next] < item.source.region) ++next;
      const Destination& destination = list_.destination(item);
      const bool imported = next < regions.size() && regions[next] == item.source.region &&
                            (!rules_.delta || is_read_whole(destination));
      if (imported && imports[next].refusal) {
        routed_.refusal = imports[next].refusal;
        continue;
      }
      if (imported) {
        layout::check_bounds(list_.pattern(item).source, item.source.offset, layout::Side::Source,
                             imports[next].memory->size());
      }
      const Device device = through_host() ? Device{} : device_of(destination);
      const bool as_before = i > 0 && numbers_[i - 1] != kRefused && device == last_device_ &&
                             imported != last_was_unimported_ &&
                             (!imported || items_[i - 1].source.region == item.source.region);
      last_device_ = device;
      last_was_unimported_ = !imported;
      if (as_before) {
        numbers_[i] = numbers_[i - 1];
      } else {
        or_refuse([&] {
          numbers_[i] = imported ? number_of(model_of(imports[next], device, deadline),
                                             imports[next].device, device)
                                 : number_of(unimported, {}, {});
        });
      }
      if (numbers_[i] != kRefused) ++models_[numbers_[i]].copies[item.pattern].count;
    }
  }

  void find_ways() {
    for (Model& model : models_) {
      model.routes =
          rules_.delta ? std::vector(model.copies.size(), kDeltaRoute)
                       : choose_routes(model.copies, model.model, method_for(model), rules_.small);
    }
    std::size_t range_end = 0;
    bool in_range = false;
    for (std::size_t i = 0; i < items_.size(); ++i) {
      if (numbers_[i] == kRefused) continue;
      if (i >= range_end) std::tie(range_end, in_range) = find_range(i);
      const std::uint16_t model = std::exchange(numbers_[i], kRefused);
      Route route = in_range ? Route{.method = Method::Span, .staged = true, .joined = true}
                             : models_[model].routes[items_[i].pattern];
      const Destination& destination = list_.destination(items_[i]);
      if (destination.is_reused) route.delta = false;
      if (rules_.defers_staging && models_[model].model.stages_gpu &&
          models_[model].destination.is_gpu()) {
        routed_.deferred = true;
        continue;
      }
      // A registration can pin gigabytes before it fails, so a destination gets one try.
      if (refused_.contains(destination.region.get())) continue;
      if (!or_refuse([&] { numbers_[i] = way_of(model, route, destination); })) {
        refused_.insert(destination.region.get());
      }
    }
  }

  Routed sort_by_way() && {
    const std::size_t ways = routed_.ways.size();
    const auto bucket = [&](std::size_t i) { return std::min<std::size_t>(numbers_[i], ways); };
    std::vector<std::size_t> starts(ways + 2);
    for (std::size_t i = 0; i < items_.size(); ++i) ++starts[bucket(i) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (std::size_t way = 0; way < ways; ++way) {
      routed_.ways[way].items = items_.subspan(starts[way], starts[way + 1] - starts[way]);
    }
    routed_.refused = items_.subspan(starts[ways]);
    if (!std::ranges::is_sorted(numbers_)) {
      const std::vector<Item> unsorted(items_.begin(), items_.end());
      for (std::size_t i = 0; i < unsorted.size(); ++i) items_[starts[bucket(i)]++] = unsorted[i];
    }
    return std::move(routed_);
  }

 private:
  struct Model {
    LinkModel model;
    Device source;  ///< The host, for all that is known, if the region is not imported.
    Device destination;
    std::vector<RepeatedCopy> copies;  ///< By pattern, as are the routes.
    std::vector<Route> routes;
  };

  [[nodiscard]] bool through_host() const {
    return !rules_.gpu_slots && (rules_.method == Method::Span || rules_.method == Method::Pack);
  }

  /// Without slots on a GPU, only direct reads keep its bytes off the host.
  [[nodiscard]] Method method_for(const Model& model) const {
    const bool needs_direct = rules_.require_gpu_direct && !rules_.gpu_slots &&
                              (model.source.is_gpu() || model.destination.is_gpu());
    return needs_direct && rules_.method == Method::Auto ? Method::Direct : rules_.method;
  }

  [[nodiscard]] bool must_stage(StagedEnds ends, Device device) const {
    return rules_.staged_ends >= ends && device.is_gpu() && !link_.transport->is_local();
  }

  [[nodiscard]] const LinkModel& model_of(const Import& import, Device destination,
                                          const Deadline& deadline) const {
    return must_stage(StagedEnds::Both, import.device)
               ? transport::kStagedGpuLink
               : import.memory->model_into(destination, deadline);
  }

  template <class Step>
  bool or_refuse(const Step& step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      if (!is_transport_failure(error)) throw;
      routed_.refusal = error;
      return false;
    }
  }

  std::uint16_t number_of(const LinkModel& model, Device source, Device destination) {
    check_method(model, rules_.method);
    const auto known = std::ranges::find_if(models_, [&](const Model& other) {
      return other.model == model && other.source == source && other.destination == destination;
    });
    if (known != models_.end()) return known - models_.begin();
    Model& added = models_.emplace_back(Model{model, source, destination});
    for (const Pattern& pattern : list_.patterns) added.copies.push_back({pattern.copy, 0});
    return models_.size() - 1;
  }

  /// The end of the items from `first` on that would be packed though they lie side by side, and
  /// whether they are enough to be read as one range.
  [[nodiscard]] std::pair<std::size_t, bool> find_range(std::size_t first) const {
    const Model& model = models_[numbers_[first]];
    if (rules_.method != Method::Auto || !model.model.readable) return {first + 1, false};
    std::int64_t bytes = 0;
    std::size_t end = first;
    for (; end < items_.size() && numbers_[end] == numbers_[first]; ++end) {
      const Item& item = items_[end];
      const Pattern& pattern = list_.pattern(item);
      if (!model.routes[item.pattern].owner_slot || pattern.source.size() != pattern.bytes) break;
      if (end > first && !joins_range(list_.gap_between(items_[end - 1], item), pattern.bytes)) {
        break;
      }
      bytes += pattern.bytes;
    }
    return {std::max(end, first + 1), end > first + 1 && bytes >= 2 * model.model.operation_cost};
  }

  std::uint16_t way_of(std::uint16_t number, Route route, const Destination& destination) {
    const LinkModel& model = models_[number].model;
    const Device device = device_of(destination);
    if (!destination.region) {
      if (route.method == Method::Direct) route.method = Method::Span;
      route.staged = true;
    }
    // Whether the link can write to the destination's memory, and so to a slot beside it.
    const auto is_reached = [&] {
      if (must_stage(StagedEnds::Reader, device)) return false;
      const transport::Registration* held = destination.region->registration(*link_.transport);
      return held != nullptr && (held->takes_any_source() || model.gpu_kernel);
    };
    if (!route.staged) route.staged = !is_reached();
    const Device source = models_[number].source;
    SlotDevices slots;
    if (rules_.gpu_slots && !route.delta) {
      if (route.owner_slot && model.readable) slots.owner = source;
      if (route.staged && device.is_gpu() && is_reached()) slots.reader = device;
    }
    if (rules_.flow == Flow::Write && (!model.writable || route.staged)) {
      fail(ErrorCode::Unsupported, "it cannot write this memory one-sidedly");
    }
    const bool stages_gpu =
        (route.owner_slot && slots.owner != source) || (route.staged && slots.reader != device);
    if (stages_gpu && destination.region && rules_.require_gpu_direct) {
      fail(ErrorCode::Unsupported,
           "require_gpu_direct is set, but the way from the owner's memory to {} leads through "
           "staging",
           to_string(device));
    }
    for (std::size_t way = 0; way < way_models_.size(); ++way) {
      const Way& known = routed_.ways[way];
      if (way_models_[way] == number && known.route == route && known.device == device &&
          known.slots == slots) {
        return way;
      }
    }
    routed_.ways.push_back({&link_, model, route, device, slots});
    way_models_.push_back(number);
    return way_models_.size() - 1;
  }

  const ReadList& list_;
  std::span<Item> items_;
  Link& link_;
  const RoutingRules& rules_;
  std::vector<std::uint16_t> numbers_;
  std::vector<Model> models_;
  std::vector<std::uint16_t> way_models_;
  Device last_device_;
  bool last_was_unimported_ = false;
  std::set<const Region*> refused_;
  Routed routed_;
};

}  // namespace

std::vector<RegionId> regions_to_import(const ReadList& list, std::span<const Item> items,
                                        const transport::Transport& transport,
                                        const RoutingRules& rules, bool owner_has_gpu) {
  const std::int64_t worthwhile =
      std::max(kBytesWorthAnImport, transport_named(transport.name()).model->operation_cost);
  std::vector<RegionId> all;
  std::vector<RegionId> large;
  // If its bytes could stay on the GPUs, one small region is imported too, to learn where such lie.
  bool has_sample = !rules.gpu_slots;
  for (auto item = items.begin(); item != items.end();) {
    const Destination& first = list.destination(*item);
    const RegionId region = item->source.region;
    std::int64_t bytes = 0;
    for (; item != items.end() && item->source.region == region; ++item) {
      if (!rules.delta || is_read_whole(list.destination(*item)))
        bytes += list.pattern(*item).bytes;
    }
    if (bytes == 0) continue;
    all.push_back(region);
    if (bytes >= worthwhile || (device_of(first).is_gpu() && !std::exchange(has_sample, true))) {
      large.push_back(region);
    }
  }
  const bool may_pack = rules.small == SmallCopies::Packed && !rules.require_gpu_direct &&
                        !owner_has_gpu &&
                        (rules.method == Method::Auto || rules.method == Method::Pack);
  return may_pack && all.size() - large.size() >= kFewImports ? large : all;
}

Routed route_items(const ReadList& list, std::span<Item> items, Link& link,
                   std::span<const RegionId> regions, std::span<const Import> imports,
                   const RoutingRules& rules, const Deadline& deadline) {
  Router router(list, items, link, rules);
  router.find_models(regions, imports, deadline);
  router.find_ways();
  return std::move(router).sort_by_way();
}

}  // namespace shardwire::datapath
