// The only file that includes Beast, which is slow to compile.
#include "registry/etcd/http.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <optional>
#include <utility>

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "net/socket.hpp"

namespace shardwire::registry::etcd {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;

std::string tls_failure() {
  const unsigned long code = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(code)) return errno_text(ERR_GET_REASON(code));
  return asio::error::get_ssl_category().message(static_cast<int>(code));
}

/// The wheel's OpenSSL looks where Debian keeps the authorities, a folder that others lack.
void trust_the_system(SSL_CTX* tls) {
  SSL_CTX_set_default_verify_paths(tls);
  if (::access(X509_get_default_cert_area(), F_OK) == 0 ||
      std::getenv(X509_get_default_cert_file_env()) != nullptr ||
      std::getenv(X509_get_default_cert_dir_env()) != nullptr) {
    return;
  }
  for (const char* bundle : {"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
                             "/etc/ssl/ca-bundle.pem", "/etc/ssl/certs/ca-certificates.crt"}) {
    if (SSL_CTX_load_verify_locations(tls, bundle, nullptr) == 1) break;
  }
  ERR_clear_error();
}

}  // namespace

struct Poller::Loop {
  asio::io_context io;
  asio::executor_work_guard<asio::io_context::executor_type> keep_running{io.get_executor()};
  asio::steady_timer first{io};  ///< Makes Asio open its descriptors now.
  std::atomic<Clock::time_point> end = Clock::time_point::max();
};

Poller::Poller() try : loop_(std::make_unique<Loop>()) {
} catch (const boost::system::system_error& error) {
  fail_system("start an event loop", error.code().value());
}

Poller::~Poller() = default;

void Poller::wake() const {
  asio::post(loop_->io, [] {});
}

void Poller::end_by(Clock::time_point time) {
  loop_->end = time;
  wake();
}

bool Poller::wait(Clock::time_point until) {
  return loop_->io.run_one_until(std::min(until, loop_->end.load())) != 0;
}

TlsContext make_tls_context(const Credentials& credentials) {
  TlsContext context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (!context) fail(ErrorCode::System, "cannot set up TLS: {}", tls_failure());
  SSL_CTX* tls = context.get();
  SSL_CTX_set_min_proto_version(tls, TLS1_2_VERSION);
  SSL_CTX_set_verify(tls, SSL_VERIFY_PEER, nullptr);
  // An encrypted key is refused, where OpenSSL would ask at the terminal.
  SSL_CTX_set_default_passwd_cb(tls, [](char*, int, int, void*) { return 0; });
  const auto load = [](int status, const char* setting, const std::string& file) {
    if (status != 1) invalid("cannot use {}={}: {}", setting, file, tls_failure());
  };
  if (const std::string& file = credentials.authority_file; file.empty()) {
    trust_the_system(tls);
  } else {
    load(SSL_CTX_load_verify_locations(tls, file.c_str(), nullptr), "SHARDWIRE_ETCD_CACERT", file);
  }
  if (const std::string& file = credentials.certificate_file; !file.empty()) {
    load(SSL_CTX_use_certificate_chain_file(tls, file.c_str()), "SHARDWIRE_ETCD_CERT", file);
    load(SSL_CTX_use_PrivateKey_file(tls, credentials.key_file.c_str(), SSL_FILETYPE_PEM),
         "SHARDWIRE_ETCD_KEY", credentials.key_file);
  }
  return context;
}

/// A pending operation keeps this alive. Beast's tcp_stream is not used, since on a timeout it
/// closes the descriptor itself, and `net::open_socket`'s must be closed by their FileDescriptor.
class Http::Stream : public std::enable_shared_from_this<Stream> {
  using Socket = asio::generic::stream_protocol::socket;

  auto handler() {
    outcome_.reset();
    return [self = shared_from_this()](const error_code& error, std::size_t moved = 0) {
      if (error != asio::error::operation_aborted) self->outcome_ = error;
      self->moved_ = moved;
    };
  }

 public:
  explicit Stream(Target target) : target_(std::move(target)), socket_(target_.poller->loop_->io) {
    buffer_.reserve(16 * kKiB);
  }
  ~Stream() { close(); }

  void open() {
    error_code error;
    for (const net::SocketAddress& address : net::resolve(target_.endpoint)) {
      close();
      const Socket::endpoint_type peer(address.get(), address.length);
      file_ = net::open_socket(address);
      error.assign(file_ ? 0 : errno, boost::system::system_category());
      if (error || socket_.assign(peer.protocol(), file_.get(), error)) continue;
      socket_.async_connect(peer, handler());
      error = finish() ? *outcome_ : asio::error::timed_out;
      if (!error) break;
    }
    if (error) fail_with(error);
    net::tune_socket(socket());
    if (target_.tls) start_tls();
  }

  void close() {
    error_code ignored;
    socket_.release(ignored);
    file_ = {};
  }

  Response exchange(std::string_view request, bool streamed) {
    for (; !request.empty(); request.remove_prefix(moved_)) {
      start([&](auto& stream) { stream.async_write_some(asio::buffer(request), handler()); });
      await();
    }
    parser_.emplace().body_limit(kMaxMessageBytes);
    std::string& body = parser_->get().body();
    while (!parser_->is_done() && (!streamed || body.find('\n') == std::string::npos)) {
      start_reading();
      await();
    }
    Response response{parser_->get().result_int(), std::exchange(body, {})};
    // Unless more has come already, the next read stays pending until it does.
    if (streamed && !parser_->is_done() && response.body.find('\n') + 1 == response.body.size()) {
      start_reading();
    }
    if (streamed) response.body = response.body.substr(0, response.body.find('\n'));
    return response;
  }

  [[nodiscard]] bool is_pending() const { return !outcome_; }
  [[nodiscard]] int socket() const { return file_.get(); }

 private:
  void start(const auto& operation) { tls_ ? operation(*tls_) : operation(socket_); }

  void start_reading() {
    start([&](auto& stream) { http::async_read_some(stream, buffer_, *parser_, handler()); });
  }

  /// Returns whether the pending operation has ended in time. If not, the socket is closed.
  bool finish() {
    const Clock::time_point until = Clock::now() + target_.timeout;
    while (is_pending() && target_.poller->wait(until)) {
    }
    // The answer may have come while this process was stopped.
    if (is_pending()) target_.poller->loop_->io.poll();
    if (is_pending()) close();
    return !is_pending();
  }

  void await() {
    if (!finish()) fail(ErrorCode::PeerLost, "it does not answer");
    if (*outcome_) fail_with(*outcome_);
  }

  void start_tls() {
    SSL* tls = SSL_new(target_.tls.get());
    if (tls == nullptr) fail(ErrorCode::System, "cannot set up TLS: {}", tls_failure());
    tls_.emplace(socket_, tls);
    const char* host = target_.endpoint.host.c_str();
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls), host) != 1) {
      if (SSL_set1_host(tls, host) != 1) invalid("'{}' is no name for a certificate", host);
      SSL_ctrl(tls, SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name,
               const_cast<char*>(host));
    }
    tls_->async_handshake(asio::ssl::stream_base::client, handler());
    await();
  }

  [[noreturn]] void fail_with(const error_code& error) {
    if (error.category() == boost::system::system_category()) {
      fail(ErrorCode::PeerLost, "{}", errno_text(error.value()));
    }
    if (error == http::error::end_of_stream || error == http::error::partial_message) {
      fail(ErrorCode::PeerLost, "it closed the connection");
    }
    if (!tls_ || error.category() == make_error_code(http::error::bad_version).category()) {
      fail(ErrorCode::PeerLost, "what listens there does not speak HTTP; check the port");
    }
    if (const long verdict = SSL_get_verify_result(tls_->native_handle()); verdict != X509_V_OK) {
      fail(ErrorCode::AuthFailed, "its certificate is not trusted: {}; check SHARDWIRE_ETCD_CACERT",
           X509_verify_cert_error_string(verdict));
    }
    const std::string reason = error.message();
    if (reason.find("certificate") != std::string::npos ||
        reason.find("unknown ca") != std::string::npos) {
      fail(ErrorCode::AuthFailed, "it refuses our certificate: {}; check SHARDWIRE_ETCD_CERT",
           reason);
    }
    fail(ErrorCode::PeerLost, "TLS failed: {}", reason);
  }

  Target target_;
  FileDescriptor file_;
  Socket socket_;
  std::optional<asio::ssl::stream<Socket&>> tls_;
  boost::beast::flat_buffer buffer_;
  std::optional<http::response_parser<http::string_body>> parser_;
  std::optional<error_code> outcome_;  ///< Of the last operation, once it has ended.
  std::size_t moved_ = 0;
};

Http::Http(const Target& target)
    : stream_(std::make_shared<Stream>(target)), host_(target.endpoint.text()) {
  stream_->open();
}

Http::~Http() {
  stream_->close();
}

int Http::socket() const {
  return stream_->socket();
}

Http::Response Http::post(std::string_view path, std::string_view headers, std::string_view body,
                          bool streamed) {
  return stream_->exchange(
      fmt::format("POST {} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}\r\n{}\r\n{}", path, host_,
                  body.size(), headers, body),
      streamed);
}

bool Http::has_more() const {
  return !stream_->is_pending();
}

}  // namespace shardwire::registry::etcd
