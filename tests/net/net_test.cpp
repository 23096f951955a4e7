#include <ifaddrs.h>
#include <malloc.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <future>
#include <map>
#include <thread>

#include <gmock/gmock.h>

#include "core/random.hpp"
#include "net/auth/token.hpp"
#include "net/rpc/listener.hpp"
#include "net/rpc/message.hpp"
#include "net/socket.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::net {
namespace {

using test::fails_with;

TEST(Address, ParsesNamesAndBothFamilies) {
  for (const char* text : {"host:7", "10.0.0.1:65535", "[::1]:0"}) {
    EXPECT_EQ(HostPort::parse(text).text(), text);
  }
  EXPECT_EQ(HostPort::parse(" [::1]:80\n").host, "::1");
  for (const char* text : {"", "host", "host:", ":7", "h:65536", "h:-1", "h:7x", "::1:7", "[::1]",
                           "a b:7", "[[a]]:7", "[a:7"}) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {text}, [&] { HostPort::parse(text); }));
  }
}

TEST(Address, ALinkLocalOneThatDoesNotResolveSaysWhy) {
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"fe80::1%absent0", "link-local"},
                         [] { resolve(HostPort::parse("[fe80::1%absent0]:7")); }));
}

TEST(Address, AWildcardIsAnnouncedInItsOwnFamily) {
  EXPECT_EQ(reachable({"0.0.0.0", 7}).host.find(':'), std::string::npos);
  ifaddrs* first = nullptr;
  ASSERT_EQ(::getifaddrs(&first), 0);
  bool has_ipv6 = false;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET6) continue;
    const bool link_local = reinterpret_cast<sockaddr_in6*>(entry->ifa_addr)->sin6_scope_id != 0;
    if (!link_local && (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING)
      has_ipv6 = true;
  }
  ::freeifaddrs(first);
  if (!has_ipv6) GTEST_SKIP() << "this host has no IPv6 address that others could reach";
  const HostPort announced = reachable({"::", 7});
  EXPECT_THAT(announced.text(), ::testing::MatchesRegex("\\[[0-9a-f:]+\\]:7"));
  EXPECT_FALSE(announced.is_loopback() || announced.is_wildcard());
}

TEST(Token, ComesFromTheArgumentTheEnvironmentOrAPrivateFile) {
  const auto folder = std::filesystem::temp_directory_path() / fmt::format("token-{}", random_id());
  ::setenv("XDG_CONFIG_HOME", folder.c_str(), 1);
  ::setenv("SHARDWIRE_TOKEN", "from-environment", 1);
  EXPECT_EQ(resolve_token("given"), "given");
  EXPECT_EQ(resolve_token(""), "from-environment");
  EXPECT_THAT(advise_on_token("given"), ::testing::HasSubstr("as an argument"));
  EXPECT_THAT(advise_on_token("from-environment"), ::testing::HasSubstr("used SHARDWIRE_TOKEN"));
  EXPECT_FALSE(std::filesystem::exists(folder));

  ::unsetenv("SHARDWIRE_TOKEN");
  auto racing = std::async(std::launch::async, [] { return resolve_token(""); });
  const std::string token = resolve_token("");
  EXPECT_EQ(racing.get(), token);
  EXPECT_EQ(token.size(), 64);
  EXPECT_THAT(advise_on_token(token), ::testing::HasSubstr((folder / "shardwire/token").string()));
  ::chmod((folder / "shardwire/token").c_str(), 0644);
  EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {"chmod 600"}, [] { resolve_token(""); }));
  std::filesystem::remove_all(folder);
}

TEST(Authenticator, AProofIsGoodForOneExchangeOnly) {
  Authenticator dialer(Role::Dialer, "secret");
  Authenticator acceptor(Role::Acceptor, "secret");
  const Bytes proof = dialer.receive(acceptor.greeting());
  EXPECT_TRUE(acceptor.receive(dialer.greeting()).empty());
  dialer.receive(acceptor.receive(proof));
  EXPECT_FALSE(dialer.refusal() || acceptor.refusal());

  Authenticator later(Role::Acceptor, "secret");
  later.receive(dialer.greeting());
  EXPECT_EQ(later.receive(proof), Bytes(32));
  EXPECT_EQ(later.refusal()->code(), ErrorCode::AuthFailed);
}

TEST(Authenticator, AProofCoversTheRoleAndBothGreetings) {
  Authenticator acceptor(Role::Acceptor, "secret");
  const Bytes theirs = Authenticator(Role::Dialer, "secret").greeting();
  const auto proof = [&](std::uint8_t role) {
    Bytes transcript = {role};
    std::ranges::copy(theirs, std::back_inserter(transcript));
    std::ranges::copy(acceptor.greeting(), std::back_inserter(transcript));
    return sign("secret", transcript);
  };
  ASSERT_EQ(acceptor.expected(), theirs.size());
  EXPECT_EQ(acceptor.receive(theirs), Bytes{});
  EXPECT_EQ(acceptor.receive(proof(0)), proof(1));
  EXPECT_FALSE(acceptor.refusal());
}

TEST(Authenticator, UnderstandsAPeerWithNoDescriptors) {
  Authenticator dialer(Role::Dialer, "secret");
  EXPECT_EQ(dialer.receive(Authenticator::greeting_out_of_files()), Bytes{});
  EXPECT_TRUE(dialer.refusal() && dialer.peer_is_out_of_files());
}

/// Echoes Transact, and never answers Pack.
class Echo final : public Session {
 public:
  void handle(wire::Verb verb, const Bytes& body, const Responder& responder) override {
    if (verb == wire::Verb::Transact) {
      responder.send({body});
      return;
    }
    if (verb != wire::Verb::Pack) refuse(verb);
  }
};

class Connections : public ::testing::Test {
 public:
  std::shared_ptr<Connection> dial(const std::string& token = "secret") {
    return Connection::dial({network.reactor, token}, {listener->address()}, "the echo");
  }

  Network network{std::make_shared<Reactor>(2), "secret"};
  std::atomic<int> sessions = 0;
  std::shared_ptr<Listener> listener =
      Listener::start(network, HostPort{"127.0.0.1"}, [this](const auto&) {
        ++sessions;
        return std::make_shared<Echo>();
      });
  Deadline deadline{Seconds(60)};

  void TearDown() override { network.reactor->stop(); }
};

TEST_F(Connections, CarryMessagesOfAnySize) {
  const auto connection = dial();
  for (const std::size_t size : {0, 1, 20 << 20}) {
    Bytes body(size);
    fill_random(body);
    EXPECT_TRUE(connection->call(wire::Verb::Transact, body, deadline).body == body);
  }
}

TEST_F(Connections, AnUnknownRequestIsRefusedAndTheConnectionLives) {
  const auto connection = dial();
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"the echo", "request 999"},
                         [&] { connection->call(static_cast<wire::Verb>(999), {}, deadline); }));
  EXPECT_EQ(connection->call(wire::Verb::Transact, {7}, deadline).body, Bytes{7});
}

TEST_F(Connections, NothingIsServedWithoutTheToken) {
  EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {"the echo"},
                         [&] { dial("wrong")->call(wire::Verb::Transact, {}, deadline); }));
  const FileDescriptor stranger(::socket(AF_INET, SOCK_STREAM, 0));
  ASSERT_EQ(::connect(stranger.get(), listener->address().get(), listener->address().length), 0);
  const std::string garbage(40, '\xff');
  ASSERT_EQ(::write(stranger.get(), garbage.data(), garbage.size()), 40);
  std::array<char, 100> reply{};
  EXPECT_EQ(::recv(stranger.get(), reply.data(), reply.size(), MSG_WAITALL), 40);
  EXPECT_EQ(sessions, 0);
}

TEST_F(Connections, PendingCallsFailWhenThePeerGoes) {
  const auto connection = dial();
  std::promise<Reply> reply;
  connection->call(wire::Verb::Pack, {}, [&](Reply result) { reply.set_value(std::move(result)); });
  connection->call(wire::Verb::Transact, {}, deadline);
  listener->close();
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"lost the echo"},
                         [&] { static_cast<void>(reply.get_future().get().body()); }));
}

// `./dev chaos --vanish` times the real thing.
TEST_F(Connections, EndWithinHalfAMinuteOfSilenceEvenIfDataIsSentLate) {
  const auto connection = dial();
  connection->call(wire::Verb::Transact, {}, deadline);
  const auto option = [&](int name) {
    int value = 0;
    socklen_t length = sizeof value;
    EXPECT_EQ(::getsockopt(connection->socket(), IPPROTO_TCP, name, &value, &length), 0);
    return value;
  };
  const int resending = option(TCP_USER_TIMEOUT) / 1000;
  const int probing = std::max(resending, option(TCP_KEEPIDLE)) + option(TCP_KEEPINTVL);
  EXPECT_GT(resending, 0);
  EXPECT_LT(probing + resending, 30);

  tolerate_silence(connection->socket(), std::chrono::seconds(2));
  EXPECT_EQ(option(TCP_USER_TIMEOUT), resending * 1000);
  tolerate_silence(connection->socket(), std::chrono::minutes(1));
  EXPECT_EQ(option(TCP_USER_TIMEOUT), 60'000);
}

TEST_F(Connections, TheNextAddressIsTriedWhenOneRefuses) {
  const SocketAddress vacant = Listener::start(network, HostPort{"127.0.0.1"}, {})->address();
  const auto connection = Connection::dial(network, {vacant, listener->address()}, "the echo");
  EXPECT_EQ(connection->call(wire::Verb::Transact, {7}, deadline).body, Bytes{7});
}

/// A blocking socket that speaks whatever the test has it say.
class RawPeer {
 public:
  explicit RawPeer(const SocketAddress& address) : socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval limit{.tv_sec = 60};
    ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    if (::connect(socket_.get(), address.get(), address.length) != 0) fail_system("connect");
  }

  void send(ByteSpan bytes) const {
    ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  void send(const FrameHeader& header) const {
    send({reinterpret_cast<const std::uint8_t*>(&header), sizeof header});
  }
  [[nodiscard]] Bytes receive(std::size_t size) const {
    Bytes bytes(size);
    bytes.resize(std::max<ssize_t>(::recv(socket_.get(), bytes.data(), size, MSG_WAITALL), 0));
    return bytes;
  }
  /// Returns all that it sent.
  [[nodiscard]] Bytes prove(const std::string& token) const {
    Authenticator dialer(Role::Dialer, token);
    Bytes sent = dialer.greeting();
    std::ranges::copy(dialer.receive(receive(dialer.expected())), std::back_inserter(sent));
    send(sent);
    dialer.receive(receive(dialer.expected()));
    return sent;
  }
  /// Whether the other end closes the connection, with nothing said beyond the opening exchange.
  [[nodiscard]] bool is_dropped() const {
    std::array<char, 73> reply{};
    const ssize_t count = ::recv(socket_.get(), reply.data(), reply.size(), MSG_WAITALL);
    if (count <= 0) return count == 0 || errno == ECONNRESET;
    return count < std::ssize(reply) &&
           (::recv(socket_.get(), reply.data(), 1, MSG_DONTWAIT) == 0 || errno == ECONNRESET);
  }

 private:
  FileDescriptor socket_;
};

/// With the four bytes that another release has after the magic.
Bytes greeting_with(const Bytes& release) {
  Bytes greeting = Authenticator(Role::Dialer, "secret").greeting();
  std::ranges::copy(release, greeting.begin() + 4);
  return greeting;
}

/// Those bytes, and how a refusal names them.
std::map<Bytes, std::string> other_releases() {
  return {{{1, 0, 1, 0}, "it runs release 0.1 (protocol 1)"},
          {{44, 1, 9, 3}, "it runs release 3.9 (protocol 300)"}};
}

std::string our_release() {
  const std::string version = SHARDWIRE_VERSION;
  return "this process release " + version.substr(0, version.rfind('.')) + ' ';
}

TEST(Releases, AClientRefusesAnotherAndNamesBoth) {
  const FileDescriptor listening(::socket(AF_INET, SOCK_STREAM, 0));
  const SocketAddress any_port = resolve({"127.0.0.1"}).front();
  ASSERT_EQ(::bind(listening.get(), any_port.get(), any_port.length), 0);
  ASSERT_EQ(::listen(listening.get(), 1), 0);
  const std::string address = SocketAddress::of_socket(listening.get()).numeric().text();
  for (const auto& [release, name] : other_releases()) {
    const auto peer = std::async(std::launch::async, [&, greeting = greeting_with(release)] {
      FileDescriptor socket(::accept(listening.get(), nullptr, nullptr));
      ::send(socket.get(), greeting.data(), greeting.size(), MSG_NOSIGNAL);
      return socket;
    });
    EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {address, name, our_release(), "one release"},
                           [&] { Client(address, {{.token = "secret"}}); }));
    peer.wait();
  }
}

TEST(Releases, OnlyTheProtocolMustBeTheSame) {
  Authenticator dialer(Role::Dialer, "secret");
  EXPECT_FALSE(dialer.receive(greeting_with({kProtocol, 0, 9, 3})).empty());
  EXPECT_FALSE(dialer.refusal());
}

TEST_F(Connections, AnotherReleaseLearnsOursAndIsDropped) {
  for (const auto& [release, name] : other_releases()) {
    const RawPeer peer(listener->address());
    peer.send(greeting_with(release));
    const Bytes answer = peer.receive(41);
    ASSERT_EQ(answer.size(), 40);
    const Release ours = Release::ours();
    EXPECT_EQ(Bytes(answer.begin(), answer.begin() + 8),
              (Bytes{'S', 'H', 'W', 'R', kProtocol, 0, ours.minor, ours.major}));
    EXPECT_GT(answer[4], 1) << "0.1 takes this for our lowest protocol, and refuses it";
    EXPECT_TRUE(peer.is_dropped());
  }
  EXPECT_EQ(sessions, 0);
}

TEST_F(Connections, ARequestWithDataEndsTheConnection) {
  const RawPeer peer(listener->address());
  static_cast<void>(peer.prove("secret"));
  FrameHeader header{.verb = static_cast<std::uint16_t>(wire::Verb::Transact), .call = 1};
  header.payload_size = 5;
  peer.send(header);
  EXPECT_TRUE(peer.is_dropped());
}

TEST(Frame, IsItsHeaderThenItsBodyThenItsData) {
  struct Digits final : Payload {
    [[nodiscard]] std::int64_t size() const override { return 5; }
    ssize_t pump(int socket) override { return ::write(socket, "12345", 5); }
  };
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const FileDescriptor sender(ends[0]);
  const FileDescriptor receiver(ends[1]);
  SendQueue queue;
  queue.push_frame(9, 7, {.body = {'a', 'b', 'c'}, .payload = std::make_shared<Digits>()});
  ASSERT_EQ(queue.flush(sender.get()), 0);
  FrameHeader header;
  ASSERT_EQ(::read(receiver.get(), &header, sizeof header), sizeof header);
  EXPECT_EQ(std::tuple(header.verb, header.call, header.body_size, header.payload_size),
            std::tuple(9, 7U, 3U, 5));
  std::string rest(1024, '\0');
  rest.resize(::read(receiver.get(), rest.data(), rest.size()));
  EXPECT_EQ(rest, "abc12345");
}

std::size_t heap_in_use() {
  const struct mallinfo2 heap = ::mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

TEST(Strangers, HarmNoRealReader) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  const TransportOptions options{.transports = {"tcp"}, .token = "secret"};
  const Registry registry({.token = "secret"});
  Volume volume(registry.address(), {options});
  volume.put(test::source_part("w", {64, 64}));
  Client reader(registry.address(), {options});
  const auto reads_go_on = [&] {
    return test::holds({"", reader.get("w")}, 1) &&
           test::holds({"", Client(registry.address(), {options}).get("w")}, 1);
  };

  std::vector<RawPeer> idle;
  for (const std::string& target : {registry.address(), volume.address()}) {
    const SocketAddress address = resolve(HostPort::parse(target)).front();
    const std::size_t heap_before = heap_in_use();
    for (int i = 0; i < 500; ++i) ASSERT_EQ(idle.emplace_back(address).receive(40).size(), 40);
    EXPECT_LT(heap_in_use(), heap_before + (500 * 5 * kKiB));
    EXPECT_TRUE(reads_go_on());

    const RawPeer wrong(address);
    static_cast<void>(wrong.prove("wrong"));
    const RawPeer replaying(address);
    replaying.send(RawPeer(address).prove("secret"));
    const RawPeer babbling(address);
    Bytes garbage(100'000);
    fill_random(garbage);
    babbling.send(garbage);
    const RawPeer boasting(address);
    const RawPeer boasting_with_the_token(address);
    static_cast<void>(boasting_with_the_token.prove("secret"));
    for (const RawPeer* peer : {&boasting, &boasting, &boasting_with_the_token}) {
      peer->send(FrameHeader{.body_size = UINT32_MAX, .verb = 2, .call = 1});
    }
    for (const RawPeer* peer :
         {&wrong, &replaying, &babbling, &boasting, &boasting_with_the_token}) {
      peer->send(FrameHeader{.verb = 2, .call = 2});
      EXPECT_TRUE(peer->is_dropped());
    }

    // The longest length that is allowed costs little until its bytes come.
    const RawPeer promising(address);
    static_cast<void>(promising.prove("secret"));
    promising.send(FrameHeader{.body_size = kMaxMessageBytes, .verb = 2, .call = 1});
    EXPECT_TRUE(reads_go_on());
    EXPECT_LT(heap_in_use(), heap_before + (64 * kMiB));
  }
  EXPECT_TRUE(std::ranges::all_of(idle, &RawPeer::is_dropped));
  EXPECT_TRUE(reads_go_on());
}

TEST_F(Connections, ACrowdOfStrangersMakesWayAndPeersAreLimited) {
  listener = Listener::start(network, resolve({"127.0.0.1"}).front(),
                             [](const auto&) { return std::make_shared<Echo>(); },
                             {.peers = 1, .unauthenticated = 4});
  std::vector<RawPeer> crowd;
  while (crowd.size() < 4) crowd.emplace_back(listener->address());
  const auto first = dial();
  EXPECT_EQ(first->call(wire::Verb::Transact, {7}, deadline).body, Bytes{7});
  EXPECT_TRUE(crowd.front().is_dropped());
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"the echo", "at most 1 connections"},
                         [&] { dial()->call(wire::Verb::Transact, {}, deadline); }));
}

/// A listener that takes four new peers at a time, and its dialers. Either can be held up.
class Starvation : public Connections {
 public:
  Starvation() {
    listener = Listener::start(listening, resolve({"127.0.0.1"}).front(),
                               [](const auto&) { return std::make_shared<Echo>(); },
                               {.unauthenticated = 4});
  }
  ~Starvation() override {
    listening.reactor->stop();
    dialling.reactor->stop();
  }

  /// Until the result is destroyed.
  static std::promise<void> stall(const Network& end) {
    std::promise<void> resume;
    std::promise<void> stalled;
    const std::future<void> has_stalled = stalled.get_future();
    end.reactor->post([stalled = std::make_shared<std::promise<void>>(std::move(stalled)),
                       resumed = resume.get_future().share()] {
      stalled->set_value();
      resumed.wait();
    });
    has_stalled.wait();
    return resume;
  }
  void dial_all(int count) {
    while (std::ssize(dialers) < count) {
      dialers.push_back(Connection::dial(dialling, {listener->address()}, "the echo"));
    }
  }
  void expect_all_served() {
    for (const auto& dialer : dialers) {
      EXPECT_EQ(dialer->call(wire::Verb::Transact, {7}, deadline).body, Bytes{7});
    }
  }

  Network listening{std::make_shared<Reactor>(1), "secret"};
  Network dialling{std::make_shared<Reactor>(1), "secret"};
  std::vector<std::shared_ptr<Connection>> dialers;
};

TEST_F(Starvation, ADialerThatWasDroppedForBeingSlowDialsAgain) {
  {
    const auto stalled = stall(dialling);
    dial_all(24);
    ASSERT_TRUE(test::eventually([&] { return listener->accepted() > 4; }));
  }
  expect_all_served();
  EXPECT_GT(listener->accepted(), dialers.size());
}

TEST_F(Starvation, AListenerDropsNobodyForItsOwnDelay) {
  {
    std::promise<void> listener_stalled;
    {
      const auto stalled = stall(dialling);
      dial_all(4);
      ASSERT_TRUE(test::eventually([&] { return listener->accepted() == 4; }));
      listener_stalled = stall(listening);
    }
    std::this_thread::sleep_for(kShortestAuthenticationLimit + kOpeningTick);
  }
  expect_all_served();
  EXPECT_EQ(listener->accepted(), 4);
}

TEST(Message, ADamagedOneIsRefused) {
  Bytes bytes = encode(wire::RegionListT{.regions = {1, 2, 3}, .transport = "tcp"});
  EXPECT_EQ(decode<wire::RegionListT>(bytes).regions.size(), 3);
  bytes.resize(bytes.size() - 9);
  for (const Bytes& damaged : {bytes, Bytes{}, Bytes(64, 0xff)}) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"damaged"},
                           [&] { decode<wire::RegionListT>(damaged); }));
  }
}

}  // namespace
}  // namespace shardwire::net
