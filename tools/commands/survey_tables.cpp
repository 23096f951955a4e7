#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "core/fail.hpp"
#include "core/printable.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "layout/selection.hpp"
#include "tools/cli/argument_values.hpp"
#include "tools/commands/survey_output.hpp"

namespace shardwire::tools {
namespace {

constexpr std::array<std::string_view, 5> kSectionNames = {"models", "missing", "readers",
                                                           "volumes", "keys"};
constexpr std::size_t kBriefRows = 10;
/// Of the things in one cell or line.
constexpr std::size_t kBriefItems = 4;

using Cells = std::vector<std::string>;

/// "ranks 0-3, 7". They are in order.
std::string format_ranks(const std::vector<std::int64_t>& ranks, std::size_t most_spans) {
  std::vector<std::string> spans;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] <= ranks[last] + 1) ++last;
    spans.push_back(ranks[first] == ranks[last] ? std::to_string(ranks[first])
                                                : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + join(spans, ", ", most_spans);
}

std::string or_dash(std::optional<std::uint64_t> version) {
  return version ? std::to_string(*version) : "-";
}

std::string name_of(const RunInfo& run) {
  return run.name.empty() ? run.id : run.name;
}

std::string process_of(const std::string& host, std::int64_t pid) {
  return pid == 0 ? "-" : fmt::format("{} pid {}", host, pid);
}

class SurveyTables {
 public:
  SurveyTables(const Survey& survey, bool brief)
      : survey_(survey),
        most_rows_(brief ? kBriefRows : SIZE_MAX),
        most_items_(brief ? kBriefItems : SIZE_MAX) {}

  /// Empty if there is nothing to show.
  [[nodiscard]] std::string section(Section section) const {
    switch (section) {
      case Section::Models:
        return models();
      case Section::Missing:
        return missing();
      case Section::Readers:
        return readers();
      case Section::Volumes:
        return volumes();
      case Section::Keys:
        break;
    }
    return keys();
  }

 private:
  [[nodiscard]] static std::string left_out(std::size_t count, Section section) {
    return fmt::format("... and {} more (--show {})\n", count,
                       kSectionNames.at(static_cast<std::size_t>(section)));
  }

  [[nodiscard]] std::string table(Section section, Cells header, std::vector<Cells> rows,
                                  std::size_t text_columns) const {
    if (rows.empty()) return {};
    const std::size_t hidden = rows.size() - std::min(rows.size(), most_rows_);
    rows.resize(rows.size() - hidden);
    for (Cells& row : rows) {
      for (std::string& cell : row) cell = printable(cell);
    }
    rows.insert(rows.begin(), std::move(header));
    return format_table(rows, text_columns) + (hidden > 0 ? left_out(hidden, section) : "");
  }

  [[nodiscard]] std::string models() const {
    std::vector<Cells> rows;
    for (const ModelInfo& model : survey_.models) {
      for (const RunInfo& run : model.runs) {
        std::vector<std::string> versions;
        versions.reserve(run.versions.size());
        for (const VersionInfo& version : run.versions) {
          versions.push_back(
              fmt::format("{}{}", version.version, version.complete() ? "" : " (incomplete)"));
        }
        rows.push_back(
            {model.name, name_of(run), std::string(to_string(run.state)),
             versions.empty() ? "-" : join(versions, ", ", most_items_),
             fmt::format("{}/{}", run.world_size - std::ssize(run.absent_ranks), run.world_size),
             std::to_string(run.keys), format_bytes(run.bytes)});
      }
    }
    return table(Section::Models, {"model", "run", "state", "versions", "ranks", "keys", "size"},
                 std::move(rows), 4);
  }

  [[nodiscard]] std::string describe_missing(const Gap& gap) const {
    if (!gap.conflict.empty()) return printable(gap.conflict);
    std::vector<std::string> regions(gap.regions.size());
    for (std::size_t i = 0; i < std::min(regions.size(), most_items_); ++i) {
      regions[i] = layout::to_string(layout::select(gap.regions[i], gap.shape));
    }
    return fmt::format("no shard holds {} of {} {}", join(regions, ", ", most_items_),
                       printable(gap.key), format_shape(gap.shape));
  }

  [[nodiscard]] std::string describe_missing(const RunInfo& run, const VersionInfo& version) const {
    std::vector<std::int64_t> behind;
    std::ranges::set_difference(version.missing_ranks, run.absent_ranks,
                                std::back_inserter(behind));
    std::string text;
    const auto add = [&](std::string_view what, const std::vector<std::int64_t>& ranks) {
      if (!ranks.empty()) text += fmt::format("  {} {}\n", what, format_ranks(ranks, most_rows_));
    };
    add("absent:", run.absent_ranks);
    add("not yet published by", behind);
    add("no longer offered by", version.passed_ranks);
    const std::size_t shown = std::min(version.gaps.size(), most_items_);
    for (std::size_t i = 0; i < shown; ++i) text += "  " + describe_missing(version.gaps[i]) + '\n';
    if (shown == version.gaps.size()) return text;
    return text + "  " + left_out(version.gaps.size() - shown, Section::Missing);
  }

  [[nodiscard]] std::string missing() const {
    std::string text;
    std::size_t versions = 0;
    for (const ModelInfo& model : survey_.models) {
      for (const RunInfo& run : model.runs) {
        if (run.versions.empty() && ++versions <= most_items_) {
          text += fmt::format("no rank of {}, run {}, has published\n{}", printable(model.name),
                              printable(name_of(run)), describe_missing(run, {}));
        }
        for (const VersionInfo& version : run.versions) {
          if (version.complete() || ++versions > most_items_) continue;
          text += fmt::format("version {} of {}, run {}, is incomplete\n{}", version.version,
                              printable(model.name), printable(name_of(run)),
                              describe_missing(run, version));
        }
      }
    }
    for (const Gap& gap : survey_.incomplete_puts) {
      if (++versions > most_items_) continue;
      text += fmt::format("version {} of {} is incomplete\n  {}\n", gap.version, printable(gap.key),
                          describe_missing(gap));
    }
    return versions > most_items_ ? text + left_out(versions - most_items_, Section::Missing)
                                  : text;
  }

  /// Readers in the same state share a row, if there are too many to show each.
  [[nodiscard]] std::string readers() const {
    std::map<std::string, std::string> run_names;
    for (const ModelInfo& model : survey_.models) {
      for (const RunInfo& run : model.runs) run_names[run.id] = name_of(run);
    }
    const auto group_key = [](const ReaderInfo* reader) {
      return std::tuple(!reader->connected, reader->model, reader->run, reader->version,
                        reader->reshares_at.empty());
    };
    std::vector<const ReaderInfo*> sorted;
    sorted.reserve(survey_.readers.size());
    for (const ReaderInfo& reader : survey_.readers) sorted.push_back(&reader);
    std::ranges::stable_sort(sorted, {}, group_key);

    const bool grouped = sorted.size() > most_rows_;
    std::vector<Cells> rows;
    for (auto first = sorted.begin(); first != sorted.end();) {
      const ReaderInfo& reader = **first;
      const auto end =
          grouped ? std::ranges::upper_bound(sorted, group_key(&reader), {}, group_key) : first + 1;
      const auto others = end - std::exchange(first, end) - 1;
      std::string who = reader.connected ? process_of(reader.host, reader.pid) : reader.id;
      if (others > 0) who += fmt::format(" and {} more", others);
      std::string state = reader.connected ? "subscribed" : "gone";
      if (!reader.reshares_at.empty()) {
        state = others > 0 ? "reshares" : "reshares at " + reader.reshares_at;
      }
      const std::string& run = run_names.try_emplace(reader.run, reader.run).first->second;
      rows.push_back({who, reader.model, state, run.empty() ? "-" : run, or_dash(reader.version)});
    }
    return table(Section::Readers, {"reader", "model", "state", "run", "pulled"}, std::move(rows),
                 4);
  }

  [[nodiscard]] std::string volumes() const {
    std::map<std::string, std::map<std::string, std::vector<std::int64_t>>> ranks_at;
    for (const ModelInfo& model : survey_.models) {
      for (const RunInfo& run : model.runs) {
        for (const RankInfo& rank : run.ranks)
          ranks_at[rank.volume][model.name].push_back(rank.rank);
      }
    }
    std::vector<Cells> rows;
    for (const VolumeInfo& volume : survey_.volumes) {
      std::vector<std::string> shares;
      for (auto& [model, ranks] : ranks_at[volume.address]) {
        std::ranges::sort(ranks);
        shares.push_back(model + ' ' + format_ranks(ranks, most_items_));
      }
      rows.push_back({volume.address, process_of(volume.host, volume.pid),
                      shares.empty() ? "-" : join(shares, "; ", most_items_),
                      std::to_string(volume.shards), format_bytes(volume.bytes)});
    }
    return table(Section::Volumes, {"volume", "process", "shares", "shards", "size"},
                 std::move(rows), 3);
  }

  [[nodiscard]] std::string keys() const {
    std::vector<Cells> rows;
    rows.reserve(survey_.keys.size());
    for (const KeyInfo& info : survey_.keys) {
      rows.push_back({info.key,
                      std::string(info.kind == ValueKind::Bytes ? "bytes" : to_string(info.dtype)),
                      format_shape(info.shape), format_bytes(count_bytes(info.shape, info.dtype)),
                      std::to_string(info.shards.size()), std::to_string(info.version),
                      info.missing.empty() ? "ready" : "incomplete"});
    }
    if (rows.size() > most_rows_) {
      std::ranges::stable_partition(rows, [](const Cells& row) { return row.back() != "ready"; });
    }
    return table(Section::Keys, {"key", "dtype", "shape", "size", "shards", "version", "state"},
                 std::move(rows), 3);
  }

  const Survey& survey_;
  std::size_t most_rows_;
  std::size_t most_items_;
};

}  // namespace

Sections parse_sections(std::string_view text) {
  Sections sections;
  for (const std::string& item : parse_list(text)) {
    const std::string name = lowercase(item);
    if (name != "all" && std::ranges::count(kSectionNames, name) == 0) {
      invalid("unknown section '{}'; use {} or all", item,
              join({kSectionNames.begin(), kSectionNames.end()}, ", "));
    }
    for (std::size_t i = 0; i < kSectionNames.size(); ++i) {
      if (name == "all" || name == kSectionNames[i]) sections.insert(static_cast<Section>(i));
    }
  }
  return sections;
}

std::string format_tables(const Survey& survey, const Sections& sections, bool brief) {
  const SurveyTables tables(survey, brief);
  std::vector<std::string> parts;
  for (const Section section : sections) {
    if (std::string text = tables.section(section); !text.empty()) {
      parts.push_back(std::move(text));
    } else if (!brief || section == Section::Keys) {
      const std::string_view name = kSectionNames.at(static_cast<std::size_t>(section));
      parts.push_back(section == Section::Missing ? "nothing is missing\n"
                                                  : fmt::format("no {}\n", name));
    }
  }
  return join(parts, "\n");
}

}  // namespace shardwire::tools
