#include "endpoint/plan.hpp"

#include <algorithm>
#include <utility>

#include "datapath/reports.hpp"
#include "datapath/transfer/transfer.hpp"
#include "endpoint/assisted_write.hpp"
#include "endpoint/open_check.hpp"
#include "layout/copies.hpp"

namespace shardwire::endpoint {
namespace {

using datapath::PeerAddress;
using datapath::ReadItem;

constexpr std::int64_t kInstantBytes = 64 * kKiB;
constexpr std::size_t kInstantCopies = 64;

/// `copy` from the remote region to the local one, with offsets in their registered memories.
ReadItem item_for(const Pairing& pairing, StridedCopy copy) {
  copy.source_offset += pairing.remote->offset;
  copy.destination_offset += pairing.local.offset;
  return {pairing.remote->region, pairing.local.memory, std::move(copy)};
}

/// Runs `step`, which follows others that have moved `report`'s bytes.
template <class Step>
void after(const Report& report, const Step& step) {
  try {
    step();
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), error.partial() || report.useful_bytes > 0);
  }
}

Remotes remotes_of(const std::vector<Pairing>& pairings) {
  Remotes remotes;
  for (const Pairing& pairing : pairings) remotes.push_back(pairing.remote);
  return remotes;
}

class ReadPlan final : public Plan {
 public:
  ReadPlan(datapath::DataPath& data_path, const PeerAddress& peer,
           const std::vector<Pairing>& pairings, Method method, const Deadline& deadline)
      : data_path_(data_path),
        batch_(data_path, peer, items_for(pairings), method),
        open_(data_path, peer, remotes_of(pairings)),
        from_gpu_(std::ranges::any_of(pairings, [](const auto& p) { return p.remote->on_gpu; })) {
    open_.run(deadline);
    batch_.bind(deadline);
    batch_.rest();
  }

  Report run(const std::optional<std::string>& notification, const Deadline& deadline) override {
    failed_ = true;
    Report report = datapath::transfer(data_path_, std::array{&batch_}, deadline);
    after(report, [&] {
      // Closing a region does not unregister a GPU allocation that others share.
      if (from_gpu_ || batch_.outlives_regions()) open_.run(deadline);
      if (notification) send_notification(data_path_, batch_.owner(), *notification, deadline);
    });
    failed_ = false;
    return report;
  }

  [[nodiscard]] bool is_instant() const override {
    return !failed_ && batch_.is_in_memory() && batch_.useful_bytes() <= kInstantBytes &&
           batch_.list().items.size() <= kInstantCopies;
  }

 private:
  static std::vector<ReadItem> items_for(const std::vector<Pairing>& pairings) {
    std::vector<ReadItem> items;
    for (const Pairing& pairing : pairings) {
      for (const StridedCopy& copy : pairing.copies) items.push_back(item_for(pairing, copy));
    }
    return items;
  }

  datapath::DataPath& data_path_;
  datapath::PeerBatch batch_;
  OpenCheck open_;
  bool from_gpu_;
  bool failed_ = false;  ///< The next run may have to connect.
};

/// Long runs between hosts' memories go one-sidedly where the link can, and the owner fetches the
/// rest.
class WritePlan final : public Plan {
 public:
  WritePlan(datapath::DataPath& data_path, PeerAddress peer, const std::vector<Pairing>& pairings,
            Method method, const Deadline& deadline)
      : data_path_(data_path),
        peer_(std::move(peer)),
        open_(data_path, peer_, remotes_of(pairings)) {
    open_.run(deadline);
    rest_.method = static_cast<std::uint8_t>(method);
    fallback_.method = rest_.method;
    std::vector<ReadItem> candidates;
    std::vector<WriteItem> write_items;
    for (const Pairing& pairing : pairings) {
      const bool candidate = (method == Method::Auto || method == Method::Direct) &&
                             !pairing.local_is_constant && !pairing.remote->on_gpu;
      for (const StridedCopy& copy : pairing.copies) {
        WriteItem item{pairing.local.memory->id(), pairing.remote->id, copy};
        item.copy.source_offset += pairing.local.offset;
        if (candidate && !pairing.local.memory->device().is_gpu()) {
          candidates.push_back(item_for(pairing, layout::simplify(layout::reversed(copy))));
          write_items.push_back(std::move(item));
        } else {
          append_item(rest_, item);
        }
      }
    }
    choose_one_sided(candidates, write_items, method, deadline);
    if (!rest_.sources.empty()) check_reachable();
  }

  Report run(const std::optional<std::string>& notification, const Deadline& deadline) override {
    Report report = datapath::empty_report();
    if (one_sided_) report = write_one_sidedly(deadline);
    after(report, [&] {
      if (one_sided_ && one_sided_->outlives_regions()) open_.run(deadline);
      if (!rest_.sources.empty()) {
        const Report delivered = request_write(data_path_, peer_, rest_, deadline);
        datapath::accumulate(report, delivered);
        report.sources.insert(report.sources.end(), delivered.sources.begin(),
                              delivered.sources.end());
      }
      if (notification) send_notification(data_path_, peer_, *notification, deadline);
    });
    return report;
  }

 private:
  /// A copy is worth writing one-sidedly if its reverse is worth reading so.
  void choose_one_sided(const std::vector<ReadItem>& candidates,
                        const std::vector<WriteItem>& write_items, Method method,
                        const Deadline& deadline) {
    if (candidates.empty()) return;
    datapath::PeerBatch reads(data_path_, peer_, candidates, method);
    reads.bind(deadline);
    std::vector<ReadItem> chosen;
    for (const datapath::Way& way : reads.ways()) {
      const bool direct =
          way.model.writable && way.route.method == Method::Direct && !way.route.staged;
      for (const datapath::ReadList::Item& item : way.items) {
        append_item(direct ? fallback_ : rest_, write_items[item.pattern]);
        if (direct) chosen.push_back(candidates[item.pattern]);
      }
    }
    if (chosen.empty()) return;
    one_sided_.emplace(data_path_, peer_, std::move(chosen), Method::Direct, datapath::Flow::Write);
  }

  Report write_one_sidedly(const Deadline& deadline) {
    bool touched = false;
    try {
      return datapath::transfer(data_path_, std::array{&*one_sided_}, deadline);
    } catch (const Error& error) {
      if (!transport::is_transport_failure(error)) throw;
      touched = error.partial();
    }
    try {
      check_reachable();
      return request_write(data_path_, peer_, fallback_, deadline);
    } catch (const Error& error) {
      throw Error(error.code(), error.what(), touched || error.partial());
    }
  }

  void check_reachable() const {
    const PeerAddress& self = data_path_.address();
    if (self.host == peer_.host || !net::HostPort::parse(self.address).is_loopback()) return;
    invalid(
        "the endpoint at {} is on another host, and has to fetch this write from {}; give this "
        "endpoint a `listen` address that it can reach",
        peer_.address, self.address);
  }

  datapath::DataPath& data_path_;
  PeerAddress peer_;
  OpenCheck open_;
  std::optional<datapath::PeerBatch> one_sided_;
  messages::AssistedWriteT fallback_;  ///< The same copies, for when their link is down.
  messages::AssistedWriteT rest_;
};

}  // namespace

std::unique_ptr<Plan> plan_read(datapath::DataPath& data_path, const PeerAddress& peer,
                                const std::vector<Pairing>& pairings, Method method,
                                const Deadline& deadline) {
  return std::make_unique<ReadPlan>(data_path, peer, pairings, method, deadline);
}

std::unique_ptr<Plan> plan_write(datapath::DataPath& data_path, const PeerAddress& peer,
                                 const std::vector<Pairing>& pairings, Method method,
                                 const Deadline& deadline) {
  return std::make_unique<WritePlan>(data_path, peer, pairings, method, deadline);
}

}  // namespace shardwire::endpoint
