#include "python/native/monitoring.hpp"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/native/values.hpp"

namespace shardwire::python {
namespace {

constexpr std::array<std::string_view, 3> kMetricKinds = {"counter", "gauge", "histogram"};

using MetricFields = std::tuple<std::string, std::string, std::string, Labels, std::uint64_t,
                                double, std::vector<std::pair<double, std::uint64_t>>>;

template <class Item, class Convert>
nb::tuple each(const std::vector<Item>& items, const Convert& convert) {
  nb::list converted;
  for (const Item& item : items) converted.append(convert(item));
  return nb::tuple(converted);
}

nb::tuple gap_fields(const Gap& gap) {
  const nb::tuple regions = each(gap.regions, [](const Slice& region) {
    return nb::make_tuple(tuple_of(region.offsets), tuple_of(region.shape));
  });
  return nb::make_tuple(text(gap.key), gap.version, tuple_of(gap.shape), regions,
                        text(gap.conflict));
}

nb::tuple run_fields(const RunInfo& run) {
  const nb::tuple ranks = each(run.ranks, [](const RankInfo& rank) {
    return nb::make_tuple(rank.rank, text(rank.volume), tuple_of(rank.versions));
  });
  const nb::tuple versions = each(run.versions, [](const VersionInfo& version) {
    return nb::make_tuple(version.version, tuple_of(version.missing_ranks),
                          tuple_of(version.passed_ranks), each(version.gaps, gap_fields));
  });
  return nb::make_tuple(run.id, text(run.name), text(to_string(run.state)), run.world_size,
                        run.keys, run.bytes, tuple_of(run.absent_ranks), ranks, versions);
}

nb::tuple model_fields(const ModelInfo& model) {
  return nb::make_tuple(text(model.name), each(model.runs, run_fields));
}

nb::tuple volume_fields(const VolumeInfo& volume) {
  return nb::make_tuple(volume.id, text(volume.address), text(volume.host), volume.pid,
                        volume.shards, volume.bytes);
}

nb::tuple reader_fields(const ReaderInfo& reader) {
  return nb::make_tuple(text(reader.id), text(reader.model), reader.connected, reader.client,
                        text(reader.host), reader.pid, reader.version, text(reader.run),
                        text(reader.reshares_at), reader.offers);
}

std::string text_of_metrics(const std::vector<MetricFields>& given) {
  Metrics metrics;
  metrics.reserve(given.size());
  for (const auto& [name, kind, help, labels, value, sum, buckets] : given) {
    const auto* known = std::ranges::find(kMetricKinds, kind);
    if (known == kMetricKinds.end()) invalid("a metric cannot be of the kind '{}'", kind);
    metrics.push_back(
        {name, static_cast<MetricKind>(known - kMetricKinds.begin()), help, labels, value, sum});
    for (const auto& [up_to, count] : buckets) metrics.back().buckets.push_back({up_to, count});
  }
  return in_engine([&] { return prometheus_text(metrics); });
}

}  // namespace

nb::tuple to_python(const Survey& survey) {
  return nb::make_tuple(each(survey.models, model_fields), each(survey.volumes, volume_fields),
                        each(survey.readers, reader_fields),
                        each(survey.keys, [](const KeyInfo& info) { return to_python(info); }),
                        each(survey.incomplete_puts, gap_fields));
}

nb::list to_python(const Metrics& metrics) {
  nb::list all;
  for (const Metric& metric : metrics) {
    const nb::tuple buckets = each(metric.buckets, [](const Bucket& bucket) {
      return nb::make_tuple(bucket.up_to, bucket.count);
    });
    all.append(nb::make_tuple(metric.name, text(kMetricKinds.at(static_cast<int>(metric.kind))),
                              metric.help, metric.labels, metric.value, metric.sum, buckets));
  }
  return all;
}

void bind_monitoring(nb::module_& module) {
  module.def("prometheus_text", text_of_metrics);
}

}  // namespace shardwire::python
