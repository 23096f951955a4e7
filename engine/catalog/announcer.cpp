#include "engine/catalog/announcer.hpp"

#include <sys/utsname.h>
#include <unistd.h>

#include "core/log.hpp"
#include "engine/records_generated.h"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kAnswerWait{0.25};

}  // namespace

void announce_process(registry::Directory& directory, const std::string& key, VolumeId id,
                      const std::string& address) {
  utsname system{};
  ::uname(&system);
  const record::ProcessT process{
      .id = id, .host = system.nodename, .pid = ::getpid(), .address = address};
  directory.post({.writes = {{key, net::encode(process)}}});
}

std::optional<registry::Result> Announcer::send(registry::Transaction transaction) {
  const InterruptScope uninterruptible([] { return false; });
  std::optional<registry::Result> newest;
  const auto collect = [&](const Deadline& deadline) {
    for (; unanswered_ > 0; --unanswered_) {
      auto answer = answers_->try_pop(deadline);
      if (!answer) return;
      if (*answer) newest = std::move(*answer);
    }
  };

  collect(Deadline(Seconds{0}));
  const bool overdue = unanswered_++ > 0;
  transaction.patient = false;
  directory_->submit(std::move(transaction), [answers = answers_](const std::optional<Error>& error,
                                                                  registry::Result result) {
    if (error && !registry::is_outage(*error) && error->code() != ErrorCode::Cancelled) {
      log(LogLevel::Warning, fmt::format("the registry refused a record: {}", error->what()));
    }
    answers->push(error ? std::nullopt : std::optional(std::move(result)));
  });
  if (!overdue) collect(Deadline(kAnswerWait));
  return newest;
}

}  // namespace shardwire::engine
