// The only file that includes Beast, which is slow to compile.
#include "registry/etcd/http.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <utility>

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "net/socket.hpp"

namespace shardwire::registry::etcd {
namespace {

std::string tls_failure() {
  const unsigned long code = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(code)) return errno_text(ERR_GET_REASON(code));
  const char* reason = ERR_reason_error_string(code);
  return reason != nullptr ? reason : "it closed the connection";
}

}  // namespace

Poller::Poller() : event_(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (!event_) fail_system("make an eventfd");
}

void Poller::wake() const {
  ::eventfd_write(event_.get(), 1);
}

void Poller::end_by(Clock::time_point time) {
  end_ = time;
  wake();
}

void Poller::poll(std::vector<pollfd>& sockets, Clock::time_point until) const {
  using std::chrono::milliseconds;
  const auto left = std::chrono::ceil<milliseconds>(std::min(until, end_.load()) - Clock::now());
  sockets.push_back({event_.get(), POLLIN});
  ::poll(sockets.data(), sockets.size(), std::clamp<std::int64_t>(left.count(), 0, INT32_MAX));
  if (eventfd_t count = 0; sockets.back().revents != 0) ::eventfd_read(event_.get(), &count);
  sockets.pop_back();
}

bool Poller::await(int socket, short events, Clock::time_point until) const {
  std::vector<pollfd> sockets = {{socket, events}};
  while (Clock::now() < end_.load()) {
    poll(sockets, until);
    if (sockets.front().revents != 0) return true;
    if (Clock::now() >= until) break;
  }
  return false;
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
    SSL_CTX_set_default_verify_paths(tls);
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

/// Bytes over TCP or TLS. OpenSSL writes without MSG_NOSIGNAL, but our threads block SIGPIPE.
class Http::Stream {
 public:
  explicit Stream(Target route) : route_(std::move(route)) {
    connect();
    if (route_.tls) shake_hands();
  }

  [[nodiscard]] int socket() const { return socket_.get(); }

  void send(std::string_view bytes) {
    while (!bytes.empty()) {
      const int size = static_cast<int>(std::min<std::size_t>(bytes.size(), 64 * kKiB));
      const ssize_t sent = tls_ ? SSL_write(tls_.get(), bytes.data(), size)
                                : ::send(socket(), bytes.data(), size, MSG_NOSIGNAL);
      if (sent > 0) {
        bytes.remove_prefix(sent);
      } else {
        await(wanted_after(sent, POLLOUT));
      }
    }
  }

  /// Appends what has come. Returns whether anything had, unless it `waits`.
  bool receive(std::string& bytes, bool waits) {
    std::array<char, 16 * kKiB> buffer;
    while (true) {
      const ssize_t count = tls_ ? SSL_read(tls_.get(), buffer.data(), buffer.size())
                                 : ::recv(socket(), buffer.data(), buffer.size(), 0);
      if (count > 0) {
        bytes.append(buffer.data(), count);
        return true;
      }
      const short events = wanted_after(count, POLLIN);
      if (!waits) return false;
      await(events);
    }
  }

 private:
  void connect() {
    int failure = 0;
    for (const net::SocketAddress& address : net::resolve(route_.endpoint)) {
      socket_ = net::open_socket(address);
      failure = socket_ && ::connect(socket(), address.get(), address.length) == 0 ? 0 : errno;
      if (failure == EINPROGRESS) {
        socklen_t length = sizeof failure;
        failure = ETIMEDOUT;
        if (route_.poller->await(socket(), POLLOUT, Clock::now() + route_.patience)) {
          ::getsockopt(socket(), SOL_SOCKET, SO_ERROR, &failure, &length);
        }
      }
      if (failure == 0) break;
    }
    if (failure != 0) fail(ErrorCode::PeerLost, "{}", errno_text(failure));
    net::tune_socket(socket());
  }

  void shake_hands() {
    const char* host = route_.endpoint.host.c_str();
    tls_.reset(SSL_new(route_.tls.get()));
    if (!tls_ || SSL_set_fd(tls_.get(), socket()) != 1) {
      fail(ErrorCode::System, "cannot set up TLS: {}", tls_failure());
    }
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls_.get()), host) != 1) {
      if (SSL_set1_host(tls_.get(), host) != 1) invalid("'{}' is no name for a certificate", host);
      SSL_ctrl(tls_.get(), SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name,
               const_cast<char*>(host));
    }
    ERR_clear_error();
    for (int status = 0; (status = SSL_connect(tls_.get())) != 1;) await(wanted_after(status, 0));
  }

  /// What to wait for after a call that moved nothing. Throws if it failed.
  short wanted_after(ssize_t result, short events) const {
    const int number = errno;
    if (!tls_) {
      if (result < 0 && number == EAGAIN) return events;
      fail(ErrorCode::PeerLost, "{}",
           result == 0 ? "it closed the connection" : errno_text(number));
    }
    const int failure = SSL_get_error(tls_.get(), static_cast<int>(result));
    if (failure == SSL_ERROR_WANT_READ) return POLLIN;
    if (failure == SSL_ERROR_WANT_WRITE) return POLLOUT;
    const std::string reason = tls_failure();
    if (const long verdict = SSL_get_verify_result(tls_.get()); verdict != X509_V_OK) {
      fail(ErrorCode::AuthFailed, "its certificate is not trusted: {}; check SHARDWIRE_ETCD_CACERT",
           X509_verify_cert_error_string(verdict));
    }
    if (reason.find("certificate") != std::string::npos || reason.ends_with("unknown ca")) {
      fail(ErrorCode::AuthFailed, "it refuses our certificate: {}; check SHARDWIRE_ETCD_CERT",
           reason);
    }
    fail(ErrorCode::PeerLost, "TLS failed: {}", reason);
  }

  void await(short events) const {
    if (!route_.poller->await(socket(), events, Clock::now() + route_.patience)) {
      fail(ErrorCode::PeerLost, "it does not answer");
    }
  }

  Target route_;
  FileDescriptor socket_;
  std::unique_ptr<SSL, void (*)(SSL*)> tls_{nullptr, SSL_free};
};

Http::Http(const Target& route)
    : stream_(std::make_unique<Stream>(route)), host_(route.endpoint.text()) {}

Http::~Http() = default;

int Http::socket() const {
  return stream_->socket();
}

Http::Response Http::post(std::string_view path, std::string_view headers, std::string_view body,
                          bool streamed) {
  namespace http = boost::beast::http;
  stream_->send(fmt::format("POST {} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}\r\n{}\r\n{}", path,
                            host_, body.size(), headers, body));
  http::response_parser<http::string_body> parser;
  parser.eager(true);
  parser.body_limit(kMaxMessageBytes);
  std::string& text = parser.get().body();
  while (!parser.is_done() && (!streamed || text.find('\n') == std::string::npos)) {
    stream_->receive(unparsed_, true);
    boost::beast::error_code error;
    while (!error && !unparsed_.empty() && !parser.is_done()) {
      unparsed_.erase(0, parser.put(boost::asio::buffer(unparsed_), error));
    }
    if (error && error != http::error::need_more) {
      fail(ErrorCode::PeerLost, "what listens there does not speak HTTP; check the port");
    }
  }
  if (const std::size_t end = text.find('\n'); streamed && end != std::string::npos) {
    // What may remain of the line's own chunk is its CRLF.
    more_ = end + 1 < text.size() || unparsed_.size() > 2 || parser.is_done();
    text.resize(end);
  }
  return {parser.get().result_int(), std::move(text)};
}

bool Http::has_more() {
  try {
    more_ = more_ || (stream_->receive(unparsed_, false) && unparsed_.size() > 2);
  } catch (const Error&) {
    more_ = true;
  }
  return more_;
}

}  // namespace shardwire::registry::etcd
