#include "endpoint/assisted_write.hpp"

#include <atomic>
#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "datapath/reports.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::endpoint {
namespace {

std::uint64_t next_write_number() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

Report decode_outcome(const net::Reply& reply, const std::string& owner, bool has_data) {
  if (reply.error) {
    const bool lost = reply.error->code() == ErrorCode::PeerLost;
    throw Error(reply.error->code(), reply.error->what(), has_data && lost);
  }
  const auto outcome = net::decode<messages::WriteResultT>(reply.body());
  if (outcome.error_code != 0) {
    const Error error =
        net::from_wire({.code = outcome.error_code, .message = outcome.error_message});
    throw in_context("the endpoint at " + owner, {error.code(), error.what(), outcome.partial});
  }
  Report report = datapath::empty_report();
  for (const auto& part : outcome.traffic) {
    const Traffic traffic{part->transport,  part->method,     part->useful_bytes,
                          part->wire_bytes, part->operations, part->staging_bytes,
                          part->peer_nics,  part->nics};
    datapath::add_source(report, {traffic, owner});
  }
  return report;
}

/// Stops a write because of `reason`. It may turn out to have succeeded.
Report stop_write(datapath::Peer& peer, std::uint64_t number, Mailbox<net::Reply>& replies,
                  const Error& reason, bool has_data) {
  peer.notify(wire::Verb::CancelWrite, net::encode(messages::CancelWriteT{.number = number}));
  const InterruptScope uninterruptible([] { return false; });
  const auto reply = replies.try_pop(Deadline(kStopPatience));
  if (!reply && !has_data) {
    fail(ErrorCode::PeerLost, "{}, and it does not answer; it may yet get the notification",
         reason.what());
  }
  if (!reply) {
    throw Error(ErrorCode::PeerLost,
                fmt::format("{}, and the endpoint at {} does not confirm that the write has "
                            "stopped; its bytes may change until it closes the region",
                            reason.what(), peer.address().address),
                true);
  }
  try {
    return decode_outcome(*reply, peer.address().address, has_data);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::Cancelled) throw;
    throw Error(reason.code(), reason.what(), error.partial());
  }
}

}  // namespace

Bytes encode_outcome(const Report& report, const std::optional<Error>& error) {
  messages::WriteResultT outcome;
  for (const SourceTraffic& part : report.sources) {
    outcome.traffic.push_back(
        std::make_unique<messages::TrafficT>(messages::TrafficT{.transport = part.transport,
                                                                .method = part.method,
                                                                .useful_bytes = part.useful_bytes,
                                                                .wire_bytes = part.wire_bytes,
                                                                .operations = part.operations,
                                                                .staging_bytes = part.staging_bytes,
                                                                .nics = part.nics,
                                                                .peer_nics = part.peer_nics}));
  }
  if (error) {
    outcome.error_code = static_cast<std::uint8_t>(error->code());
    outcome.error_message = error->what();
    outcome.partial = error->partial();
  }
  return net::encode(outcome);
}

Report request_write(datapath::DataPath& data_path, const datapath::PeerAddress& owner,
                     messages::AssistedWriteT& request, const Deadline& deadline) {
  const bool has_data = !request.sources.empty();
  const std::string activity =
      (has_data ? "writing to the endpoint at " : "notifying the endpoint at ") + owner.address;
  deadline.check(activity);
  request.number = next_write_number();
  request.sender = data_path.address().id;
  request.sender_address = data_path.address().address;
  request.sender_host = data_path.address().host;
  request.timeout_seconds = Seconds(deadline.remaining()).count();

  const auto peer = data_path.peer(owner);
  const auto replies = std::make_shared<Mailbox<net::Reply>>();
  peer->call(wire::Verb::AssistedWrite, net::encode(request),
             [replies](net::Reply reply) { replies->push(std::move(reply)); });
  net::Reply reply;
  try {
    reply = replies->pop(deadline, activity);
  } catch (const Error& reason) {
    return stop_write(*peer, request.number, *replies, reason, has_data);
  }
  return decode_outcome(reply, owner.address, has_data);
}

void send_notification(datapath::DataPath& data_path, const datapath::PeerAddress& owner,
                       std::string_view message, const Deadline& deadline) {
  messages::AssistedWriteT request;
  request.notifies = true;
  request.notification = message;
  request_write(data_path, owner, request, deadline);
}

void start_notification(datapath::DataPath& data_path, const datapath::PeerAddress& owner,
                        std::string_view message,
                        std::function<void(const std::optional<Error>&)> done) {
  const messages::AssistedWriteT request{.sender_address = data_path.address().address,
                                         .notifies = true,
                                         .notification = std::string(message)};
  data_path.peer(owner)->call(
      wire::Verb::AssistedWrite, net::encode(request),
      [address = owner.address, done = std::move(done)](const net::Reply& reply) {
        std::optional<Error> error;
        try {
          decode_outcome(reply, address, false);
        } catch (...) {
          error = current_error();
        }
        done(error);
      });
}

}  // namespace shardwire::endpoint
