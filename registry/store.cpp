#include "registry/store.hpp"

#include <algorithm>
#include <ext/pb_ds/assoc_container.hpp>
#include <functional>
#include <utility>

#include "core/random.hpp"
#include "registry/ranges.hpp"
#include "registry/revision.hpp"

namespace shardwire::registry {
namespace {

constexpr std::uint64_t kNoRecords = UINT64_MAX;

}  // namespace

class Store::Entries {
 public:
  struct Entry {
    Bytes value;
    std::uint64_t revision = 0;
    std::uint64_t first_revision = 0;  ///< Lower if it was restored.
    Writer writer = 0;                 ///< None if durable.
    Keeper keeper = Keeper::Nobody;
  };

  struct Summary {
    std::uint64_t count = 0;
    std::uint64_t revision = 0;  ///< The newest.

    void add(const Summary& more) {
      count += more.count;
      revision = std::max(revision, more.revision);
    }
  };

  /// Has the tree keep a Summary of each subtree.
  template <class ConstNode, class Node, class Compare, class Allocator>
  struct Summarising {
    using metadata_type =
        Summary;  // NOLINT(readability-identifier-naming): the tree's name for it.

    void operator()(Node node, ConstNode none) const {
      Summary summary{1, (*node)->second.revision};
      for (const ConstNode child : {node.get_l_child(), node.get_r_child()}) {
        if (child != none) summary.add(child.get_metadata());
      }
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the tree offers no other way.
      const_cast<Summary&>(node.get_metadata()) = summary;
    }
  };

  using Tree =
      __gnu_pbds::tree<std::string, Entry, std::less<>, __gnu_pbds::rb_tree_tag, Summarising>;
  using Visitor = std::function<void(const std::string&, const Entry&)>;

  /// `visit` gets the range's records that were written after revision `after`, in key order.
  Summary scan(const Range& range, std::uint64_t after = kNoRecords, Visitor visit = {}) {
    Scan scan{&range, after, std::move(visit)};
    descend(scan, tree.node_begin(), false, false);
    return scan.found;
  }

  Tree tree;
  std::uint64_t visited = 0;

 private:
  struct Scan {
    const Range* range;
    std::uint64_t after;
    Visitor visit;
    Summary found;
  };

  /// The flags say whether the subtree is known not to reach out of the range on that side.
  // NOLINTNEXTLINE(misc-no-recursion): the tree is balanced.
  void descend(Scan& scan, Tree::node_const_iterator node, bool left_inside, bool right_inside) {
    if (node == tree.node_end()) return;
    ++visited;
    const auto& [key, entry] = **node;
    if (left_inside && right_inside && node.get_metadata().revision <= scan.after) {
      scan.found.add(node.get_metadata());
    } else if (contains(*scan.range, key)) {
      descend(scan, node.get_l_child(), left_inside, true);
      scan.found.add({1, entry.revision});
      if (entry.revision > scan.after) scan.visit(key, entry);
      descend(scan, node.get_r_child(), true, right_inside);
    } else {
      descend(scan, key < scan.range->key ? node.get_r_child() : node.get_l_child(), left_inside,
              right_inside);
    }
  }
};

Store::Store()
    : epoch_(random_id()), revision_(first_revision()), entries_(std::make_unique<Entries>()) {}

Store::~Store() = default;

std::size_t Store::size() const {
  return entries_->tree.size();
}

std::uint64_t Store::records_visited() const {
  return entries_->visited;
}

void Store::erase(const std::string& key) {
  const auto entry = entries_->tree.find(key);
  if (entry == entries_->tree.end()) return;
  if (entry->second.writer != 0) keys_by_writer_[entry->second.writer].erase(key);
  entries_->tree.erase(entry);
}

bool Store::apply(Transaction& transaction, Writer writer, Keys& changed) {
  for (const Range& condition : transaction.conditions) {
    if (entries_->scan(condition).revision != condition.revision) return false;
  }
  if (transaction.erases.empty() && transaction.writes.empty()) return true;
  for (const Record& record : transaction.writes) revision_ = std::max(revision_, record.revision);
  ++revision_;
  Entries::Tree& tree = entries_->tree;
  for (const Range& range : transaction.erases) {
    for (auto [entry, last] = entries_in(tree, range); entry != last;) {
      erase(*changed.insert((entry++)->first).first);
    }
  }
  for (Record& record : transaction.writes) {
    const auto old = tree.find(record.key);
    if (record.revision != 0 && old != tree.end() &&
        record.revision <= old->second.first_revision) {
      continue;
    }
    // Only erasing and inserting bring the summaries up to date.
    erase(record.key);
    const Entries::Entry entry{.revision = revision_,
                               .first_revision = record.revision != 0 ? record.revision : revision_,
                               .writer = record.durable ? 0 : writer,
                               .keeper = record.keeper};
    tree.insert({record.key, entry}).first->second.value = std::move(record.value);
    if (!record.durable) keys_by_writer_[writer].insert(record.key);
    changed.insert(record.key);
  }
  return true;
}

Store::Keys Store::forget(Writer writer) {
  auto keys = keys_by_writer_.extract(writer);
  if (!keys) return {};
  ++revision_;
  for (const std::string& key : keys.mapped()) entries_->tree.erase(key);
  return std::move(keys.mapped());
}

std::uint64_t Store::wanted_after(const Transaction& transaction, const Range& range) const {
  if (range.count_only) return kNoRecords;
  return transaction.epoch == epoch_ ? range.revision : 0;
}

Result Store::read(const Transaction& transaction) const {
  Result result{.revision = revision_, .epoch = epoch_};
  for (const Range& range : transaction.reads) {
    std::vector<Record> records;
    const Entries::Summary all =
        entries_->scan(range, wanted_after(transaction, range),
                       [&](const std::string& key, const Entries::Entry& entry) {
                         records.push_back({key, entry.value, entry.writer == 0, entry.keeper,
                                            entry.first_revision});
                       });
    result.ranges.push_back({std::move(records), all.count, all.revision});
  }
  return result;
}

std::size_t Store::bytes_to_read(const Transaction& transaction) const {
  std::size_t bytes = 0;
  for (const Range& range : transaction.reads) {
    const std::uint64_t after = wanted_after(transaction, range);
    if (after == kNoRecords) continue;
    entries_->scan(range, after, [&](const std::string& key, const Entries::Entry& entry) {
      bytes += key.size() + entry.value.size();
    });
  }
  return bytes;
}

bool Store::has_changes(const Transaction& transaction) const {
  return transaction.epoch != epoch_ ||
         std::ranges::any_of(transaction.reads, [this](const Range& range) {
           const Entries::Summary now = entries_->scan(range);
           return now.count != range.known_count || now.revision > range.revision;
         });
}

}  // namespace shardwire::registry
