#include "tools/latency/owner.hpp"

#include <sys/prctl.h>

#include <csignal>
#include <cstring>
#include <iostream>
#include <thread>

#include <boost/json/parse.hpp>
#include <boost/json/value_to.hpp>

#include "core/fail.hpp"
#include "core/mapping.hpp"
#include "tools/cli/record.hpp"

namespace shardwire::tools::latency {
namespace {

template <class Field>
Field field_of(const boost::json::value& object, std::string_view name) {
  return boost::json::value_to<Field>(object.at(name));
}

void own_region(const boost::json::value& job) {
  using Names = std::vector<std::string>;
  Endpoint endpoint({.transport = {.transports = field_of<Names>(job, "transports"),
                                   .devices = field_of<Names>(job, "devices"),
                                   .token = field_of<std::string>(job, "token")},
                     .spin = Seconds(field_of<double>(job, "spin"))});
  const auto memory = Mapping::anonymous(field_of<std::int64_t>(job, "bytes"));
  std::memset(memory->data(), 1, memory->size());
  const Region region =
      endpoint.register_memory(memory->data(), memory->size(), {.writable = true});
  const std::string descriptor = region.descriptor();
  Record().add("descriptor", std::vector<int>(descriptor.begin(), descriptor.end())).print();
  while (true) {
    // As an engine does between its steps. A wake-up for each would take a third processor.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    endpoint.notifications();
  }
}

}  // namespace

Owner::Owner(const EndpointOptions& options, std::int64_t bytes) {
  process_.send(Record()
                    .add("transports", options.transport.transports)
                    .add("devices", options.transport.devices)
                    .add("token", options.transport.token)
                    .add("spin", options.spin.count())
                    .add("bytes", bytes)
                    .text());
  const std::string line = process_.read_line(Deadline(kDefaultTimeout), "starting the owner");
  if (line.empty()) fail(ErrorCode::System, "the owner's process has died");
  const boost::json::value answer = boost::json::parse(line);
  if (answer.as_object().contains("error")) {
    throw Error(static_cast<ErrorCode>(field_of<int>(answer, "code")),
                "the owner: " + field_of<std::string>(answer, "error"));
  }
  for (const int byte : field_of<std::vector<int>>(answer, "descriptor")) {
    descriptor_.push_back(static_cast<char>(byte));
  }
}

void run_owner() {
  // If the parent has died already, printing to it ends this process instead.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    std::string job;
    std::getline(std::cin, job);
    own_region(boost::json::parse(job));
  } catch (...) {
    const Error error = current_error();
    Record().add("code", static_cast<int>(error.code())).add("error", error.what()).print();
  }
}

}  // namespace shardwire::tools::latency
