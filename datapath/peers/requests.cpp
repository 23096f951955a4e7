#include "datapath/peers/requests.hpp"

#include <algorithm>

namespace shardwire::datapath {

void Requests::send(Request request) {
  Pending& sent = pending_.emplace(++sent_, Pending{std::move(request)}).first->second;
  sent.peer->call(sent.verb, sent.reconnect ? sent.body : std::exchange(sent.body, {}),
                  [replies = replies_, number = sent_, answered = sent.answered](net::Reply reply) {
                    *answered = !reply.error || reply.error->code() != ErrorCode::PeerLost;
                    replies->push({number, std::move(reply)});
                  });
}

void Requests::take(std::size_t number, const net::Reply& reply) {
  auto answered = pending_.extract(number);
  if (!answered) return;
  last_reply_ = Clock::now();
  Request& request = answered.mapped();
  if (request.abandoned != nullptr && *request.abandoned) return;
  if (reply.error && request.reconnect && request.peer->lost()) {
    request.peer = std::exchange(request.reconnect, nullptr)();
    if (request.peer) {
      send(std::move(request));
      return;
    }
  }
  if (request.on_reply) request.on_reply(reply);
}

bool Requests::try_wait(Seconds silence_limit, const Deadline& deadline) {
  try {
    return wait(silence_limit, deadline);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::Timeout) throw;
    return false;
  }
}

bool Requests::wait(Seconds silence_limit, const Deadline& deadline,
                    const std::function<void()>& on_wait) {
  for (auto& [number, request] : pending_) request.since = Clock::now();
  for (bool complete = true;;) {
    std::erase_if(pending_,
                  [](const auto& e) { return e.second.abandoned && *e.second.abandoned; });
    if (pending_.empty()) return complete;
    if (on_wait && std::ranges::none_of(pending_, [](const auto& e) { return e.second.silent; })) {
      on_wait();
    }
    const std::size_t awaited = pending_.size();
    const Deadline period = deadline.within(std::min(silence_limit, SourceHealth::kCheckPeriod));
    while (!pending_.empty()) {
      const auto reply = replies_->try_pop(period);
      if (!reply) break;
      take(reply->first, reply->second);
    }
    if (pending_.empty()) return complete;
    deadline.check("waiting for " + pending_.begin()->second.peer->address().label());
    // While the others' replies still come in, it may be this process that is slow.
    if (pending_.size() < awaited) continue;

    if (gives_up_silent(silence_limit)) complete = false;
  }
}

bool Requests::gives_up_silent(Seconds silence_limit) {
  const std::size_t awaited = pending_.size();
  const auto now = Clock::now();
  for (auto entry = pending_.begin(); entry != pending_.end();) {
    Pending& request = (entry++)->second;
    const Seconds quiet =
        request.peer->quiet_for(request.since, std::max(last_reply_, request.may_work_until), now);
    if (quiet >= silence_limit / 2 && now < request.may_work_until) request.peer->ping();
    if (quiet < silence_limit) continue;
    if (request.abandoned != nullptr && *request.abandoned) continue;
    request.since = now;
    const SourceFailure silence =
        data_path_.health().mark_silent(request.peer->address(), silence_limit, request.answered);
    request.silent = request.on_silence && request.on_silence(silence);
    if (request.silent) continue;
    pending_.erase(std::prev(entry));
  }
  return pending_.size() < awaited;
}

}  // namespace shardwire::datapath
