#include "registry/etcd/gateway.hpp"

#include <algorithm>
#include <utility>

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>
#include <openssl/evp.h>

#include "core/fail.hpp"
#include "core/parsing.hpp"

namespace shardwire::registry::etcd {
namespace {

namespace json = boost::json;

/// gRPC's status codes.
enum class Status : std::uint8_t {
  InvalidArgument = 3,
  PermissionDenied = 7,
  ResourceExhausted = 8,
};

std::string to_base64(std::string_view bytes) {
  std::string text((((bytes.size() + 2) / 3) * 4) + 1, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(bytes.data()),
                              static_cast<int>(bytes.size())));
  return text;
}

std::string from_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                             reinterpret_cast<const unsigned char*>(text.data()),
                             static_cast<int>(text.size()));
  size -= text.ends_with("==") ? 2 : text.ends_with('=') ? 1 : 0;
  if (size < 0) fail(ErrorCode::PeerLost, "its answer is damaged");
  bytes.resize(size);
  return bytes;
}

// The gateway leaves out what is zero or empty, and writes 64-bit numbers as text.

const json::value& field(const json::value& object, std::string_view name) {
  static const json::value absent;
  const json::value* found = object.is_object() ? object.get_object().if_contains(name) : nullptr;
  return found != nullptr ? *found : absent;
}

std::string_view text_in(const json::value& object, std::string_view name) {
  const json::string* text = field(object, name).if_string();
  return text != nullptr ? std::string_view(*text) : std::string_view();
}

std::int64_t number_in(const json::value& object, std::string_view name) {
  if (const std::int64_t* number = field(object, name).if_int64()) return *number;
  return to_number<std::int64_t>(text_in(object, name)).value_or(0);
}

const json::array& list_in(const json::value& object, std::string_view name) {
  static const json::array empty;
  const json::array* list = field(object, name).if_array();
  return list != nullptr ? *list : empty;
}

json::object describe(const Span& span) {
  json::object object;
  object["key"] = to_base64(span.first);
  if (span.end != span.first + '\0') object["range_end"] = to_base64(span.end);
  return object;
}

json::object wrap(std::string_view name, json::object inner) {
  json::object outer;
  outer[name] = std::move(inner);
  return outer;
}

[[noreturn]] void fail_with(const json::value& failure) {
  const std::string_view message = text_in(failure, "message");
  const auto status =
      static_cast<Status>(std::max(number_in(failure, "code"), number_in(failure, "grpc_code")));
  const auto says = [&](std::string_view words) {
    return message.find(words) != std::string::npos;
  };
  if (status == Status::PermissionDenied) {
    fail(ErrorCode::AuthFailed,
         "{}; SHARDWIRE_ETCD_USER must name a user who may read and write under the prefix",
         message);
  }
  if (says("user name is empty") || says("authentication failed") ||
      says("authentication is not")) {
    fail(ErrorCode::AuthFailed, "{}; check SHARDWIRE_ETCD_USER and SHARDWIRE_ETCD_PASSWORD",
         message);
  }
  if (says("too many operations") || says("too large")) {
    fail(ErrorCode::LimitExceeded, "{}; keep etcd's limits at their defaults or higher", message);
  }
  if (status == Status::ResourceExhausted && !says("too many requests")) {
    fail(ErrorCode::LimitExceeded, "{}; compact and defragment etcd", message);
  }
  // Any other refusal is temporary: no leader, an expired login or lease, a compacted revision.
  const bool lasting = status == Status::InvalidArgument && !says("auth");
  fail(lasting ? ErrorCode::InvalidArgument : ErrorCode::PeerLost, "{}", message);
}

json::value ask(Http& http, std::string_view path, std::string_view headers,
                const json::object& request, bool streamed = false) {
  const Http::Response response = http.post(path, headers, json::serialize(request), streamed);
  boost::system::error_code error;
  json::value answer = json::parse(response.body, error);
  if (response.body.starts_with("CommonName")) {
    fail(ErrorCode::AuthFailed,
         "with logins on, etcd's gateway takes only certificates with no CN");
  }
  if (response.body.find("HTTPS server") != std::string::npos && error) {
    fail(ErrorCode::PeerLost, "it expects TLS; use etcds://");
  }
  if (!text_in(answer, "message").empty()) fail_with(answer);
  if (field(answer, "error").is_object()) fail_with(field(answer, "error"));
  if (error || response.status != 200) {
    fail(ErrorCode::PeerLost,
         "it answers {} with status {}; it must be etcd 3.4 or later, with its gateway on", path,
         response.status);
  }
  return answer;
}

json::object name_lease(std::int64_t lease) {
  json::object request;
  request["ID"] = std::to_string(lease);
  return request;
}

}  // namespace

Span Span::of_prefix(const std::string& prefix) {
  std::string end = prefix;
  while (end.back() == '\xff') end.pop_back();  // Every prefix starts with '/'.
  end.back() = static_cast<char>(static_cast<unsigned char>(end.back()) + 1);
  return {prefix, std::move(end)};
}

Gateway::Gateway(Target target, const Credentials& credentials)
    : target_(std::move(target)),
      http_(target_),
      // A member that is cut off from the others then refuses at once.
      headers_("Grpc-Metadata-hasleader: true\r\n") {
  if (credentials.user.empty()) return;
  json::object login;
  login["name"] = credentials.user;
  login["password"] = credentials.password;
  const json::value answer = ask(http_, "/v3/auth/authenticate", headers_, login);
  headers_ += fmt::format("Authorization: {}\r\n", text_in(answer, "token"));
}

TxnResult Gateway::commit(const Txn& txn) {
  json::array checks;
  for (const Txn::Check& check : txn.checks) {
    json::object object = describe(check.span);
    object["target"] = "MOD";
    object["result"] = check.before ? "LESS" : "EQUAL";
    object["mod_revision"] = std::to_string(check.modified);
    checks.push_back(std::move(object));
  }
  json::array operations;
  for (const Txn::Put& put : txn.puts) {
    json::object object = describe(Span::of_key(put.key));
    object["value"] = to_base64(put.value);
    object["lease"] = std::to_string(put.lease);
    operations.push_back(wrap("request_put", std::move(object)));
  }
  for (const Span& span : txn.deletes) {
    operations.push_back(wrap("request_delete_range", describe(span)));
  }
  for (const Txn::Get& get : txn.gets) {
    json::object object = describe(get.span);
    if (get.at != 0) object["revision"] = std::to_string(get.at);
    if (get.modified_since != 0) object["min_mod_revision"] = std::to_string(get.modified_since);
    if (get.first_only) object["limit"] = "1";
    operations.push_back(wrap("request_range", std::move(object)));
  }
  json::object request;
  request["compare"] = std::move(checks);
  request["success"] = std::move(operations);

  const json::value answer = ask(http_, "/v3/kv/txn", headers_, request);
  TxnResult result{.succeeded = field(answer, "succeeded") == json::value(true),
                   .revision = number_in(field(answer, "header"), "revision")};
  for (const json::value& response : list_in(answer, "responses")) {
    const json::value& range = field(response, "response_range");
    if (!range.is_object()) continue;
    TxnResult::Found& found = result.found.emplace_back();
    found.count = number_in(range, "count");
    for (const json::value& entry : list_in(range, "kvs")) {
      found.entries.push_back({from_base64(text_in(entry, "key")),
                               from_base64(text_in(entry, "value")),
                               number_in(entry, "mod_revision")});
    }
  }
  if (result.revision <= 0 || (result.succeeded && result.found.size() != txn.gets.size())) {
    fail(ErrorCode::PeerLost, "its answer is not etcd's; check the port");
  }
  return result;
}

std::int64_t Gateway::grant_lease(Clock::duration lifetime) {
  json::object request;
  request["TTL"] = std::chrono::ceil<std::chrono::seconds>(lifetime).count();
  const std::int64_t lease = number_in(ask(http_, "/v3/lease/grant", headers_, request), "ID");
  if (lease == 0) fail(ErrorCode::PeerLost, "it granted no lease");
  return lease;
}

bool Gateway::renew_lease(std::int64_t lease) {
  const json::value answer = ask(http_, "/v3/lease/keepalive", headers_, name_lease(lease));
  return number_in(field(answer, "result"), "TTL") > 0;
}

void Gateway::revoke_lease(std::int64_t lease) {
  ask(http_, "/v3/lease/revoke", headers_, name_lease(lease));
}

std::unique_ptr<Http> Gateway::watch(const Span& span) {
  auto stream = std::make_unique<Http>(target_);
  const json::value answer =
      ask(*stream, "/v3/watch", headers_, wrap("create_request", describe(span)), true);
  if (const json::value& result = field(answer, "result"); field(result, "canceled").is_bool()) {
    fail(ErrorCode::PeerLost, "it refuses a watch: {}", text_in(result, "cancel_reason"));
  }
  return stream;
}

std::string Gateway::local_host() const {
  return net::SocketAddress::of_socket(http_.socket()).numeric().host;
}

}  // namespace shardwire::registry::etcd
