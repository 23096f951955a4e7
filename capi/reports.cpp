#include "capi/reports.hpp"

#include <optional>

#include "capi/per_thread.hpp"
#include "capi/results.hpp"

namespace shardwire::capi {
namespace {

std::optional<Report>& last_report() {
  return of_this_thread<std::optional<Report>>();
}

shardwire_source_traffic source_to_c(const SourceTraffic& traffic, Arena&) {
  return {.source = traffic.source.c_str(),
          .transport = traffic.transport.c_str(),
          .method = traffic.method.c_str(),
          .useful_bytes = traffic.useful_bytes,
          .wire_bytes = traffic.wire_bytes,
          .operations = traffic.operations,
          .staging_bytes = traffic.staging_bytes,
          .seconds = traffic.seconds.count(),
          .nics = traffic.nics.c_str(),
          .peer_nics = traffic.peer_nics.c_str()};
}

shardwire_report_details details_to_c(const Report& report, Arena& arena) {
  return {.table = arena.text(explain(report)),
          .run = report.run.c_str(),
          .slowest_source = report.slowest_source.c_str(),
          .sources = arena.list(report.sources, source_to_c),
          .source_count = report.sources.size(),
          .missing_keys = arena.texts(report.missing_keys),
          .missing_key_count = report.missing_keys.size(),
          .unread_keys = arena.texts(report.unread_keys),
          .unread_key_count = report.unread_keys.size()};
}

}  // namespace

void ReportOutput::fill(Report report) const {
  if (!output_) return;
  shardwire_report result{.useful_bytes = report.useful_bytes,
                          .wire_bytes = report.wire_bytes,
                          .operations = report.operations,
                          .staging_bytes = report.staging_bytes,
                          .version = report.version,
                          .plan_seconds = report.plan_seconds.count(),
                          .transfer_seconds = report.transfer_seconds.count(),
                          .failovers = report.failovers,
                          .wait_seconds = report.wait_seconds.count(),
                          .staged_bytes = report.staged_bytes,
                          .run_revision = report.run_revision,
                          .slowest_bytes_per_second = report.slowest_bytes_per_second};
  copy_text(report.transport, result.transport);
  copy_text(report.method, result.method);
  output_.fill(result);
  last_report() = std::move(report);
}

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_last_report(const shardwire_report_details** details) {
  return guarded([&] {
    auto& result = required(details, "details");
    if (!last_report()) invalid("no call on this thread has filled in a report yet");
    result = hand_over(*last_report(), details_to_c);
  });
}

void shardwire_report_details_destroy(const shardwire_report_details* details) {
  take_back(details);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
