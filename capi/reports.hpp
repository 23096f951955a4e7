#pragma once

#include "capi/boundary.hpp"
#include "shardwire/report.hpp"

namespace shardwire::capi {

/// A report to fill in, or none. One that is filled in becomes this thread's last.
class ReportOutput {
 public:
  explicit ReportOutput(shardwire_report* theirs) : output_(theirs) {}

  void fill(Report report) const;

 private:
  Output<shardwire_report> output_;
};

}  // namespace shardwire::capi
