#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <deque>
#include <optional>

#include "benchmarks/scale.hpp"
#include "core/concurrency/deadline.hpp"
#include "core/fail.hpp"
#include "core/file_descriptor.hpp"
#include "shardwire/shardwire.hpp"
#include "tools/bench/measure.hpp"
#include "tools/synthetic/cluster.hpp"
#include "tools/synthetic/pattern.hpp"

namespace shardwire::tools {
namespace {

constexpr int kRounds = 5;

std::string receive(int socket) {
  std::array<char, 256> text{};
  const ssize_t size = ::recv(socket, text.data(), text.size(), 0);
  if (size <= 0) fail(ErrorCode::PeerLost, "a process of the benchmark has ended");
  return {text.data(), static_cast<std::size_t>(size)};
}

void send(int socket, const std::string& text) {
  if (::send(socket, text.data(), text.size(), MSG_NOSIGNAL) < 0) fail_system("reach a trainer");
}

struct Job {
  Model model;
  TransportOptions transport;
  std::string memory;
};

/// Gets the registry's address, and then versions to publish.
void train(int socket, const Job& job, std::int64_t rank, std::int64_t world_size) {
  Volume volume(receive(socket), {.transport = job.transport});
  std::vector<Part> parts =
      shard_model(job.model, layout::MeshLayout::parse(fmt::format("{}:S(0)", world_size)), rank);
  // Each by itself, as a framework allocates them.
  for (Part& part : parts) {
    const Shape& shape = part.tensor.shape;
    part.tensor = job.memory == "volume" ? volume.empty(shape, DType::BFloat16)
                                         : allocate_tensor(shape, DType::BFloat16);
  }
  fill_with_pattern(parts);
  Share share = volume.share(
      "model", parts, {.rank = rank, .world_size = world_size, .copy = job.memory == "copy"});
  while (true) {
    share.publish(std::stoull(receive(socket)));
    send(socket, "published");
  }
}

/// It must be made before this process has threads.
class Trainer : Immovable {
 public:
  Trainer(const Job& job, std::int64_t rank, std::int64_t world_size) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) != 0) fail_system("make a socket");
    socket_ = FileDescriptor(ends[0]);
    const FileDescriptor theirs(ends[1]);
    pid_ = ::fork();
    if (pid_ < 0) fail_system("start a trainer");
    if (pid_ > 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      train(theirs.get(), job, rank, world_size);
    } catch (const std::exception& error) {
      fmt::print(stderr, "trainer {}: {}\n", rank, error.what());
    }
    ::_exit(1);
  }
  ~Trainer() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  [[nodiscard]] int socket() const { return socket_.get(); }

 private:
  FileDescriptor socket_;
  pid_t pid_ = 0;
};

class Run {
 public:
  Run(const Job& job, std::int64_t world_size) : job_(job) {
    for (std::int64_t rank = 0; rank < world_size; ++rank) {
      trainers_.emplace_back(job, rank, world_size);
    }
  }

  void start() {
    registry_.emplace(RegistryOptions{.token = job_.transport.token});
    for (const Trainer& trainer : trainers_) send(trainer.socket(), registry_->address());
    publish();
  }

  /// As a new worker, and then for further versions.
  void pull_versions(const std::vector<Part>& wanted) {
    clear_parts(wanted);
    const PeakMemory memory;
    const std::int64_t heap_before = heap_bytes();
    Client client(registry_->address(), {.transport = job_.transport});
    std::optional<Subscription> subscription;
    first_.note(*this, client,
                [&] { return subscription.emplace(client.subscribe("model", wanted)).pull(); });
    heap_bytes_ = heap_bytes() - heap_before;
    resident_bytes_ = memory.bytes();
    staging_bytes_ = client.counters().at("staging_bytes");
    verify_pattern(wanted);
    // Snapshots alternate between two buffers, and this one is read for the first time.
    publish();
    subscription->pull({.whole = true});
    publish();
    clear_parts(wanted);
    later_.note(*this, client, [&] { return subscription->pull({.whole = true}); });
    verify_pattern(wanted);
  }

  [[nodiscard]] Record record() const {
    return Record()
        .add("trainers", trainers_.size())
        .add("shards", trainers_.size() * job_.model.size())
        .add("heap_bytes", heap_bytes_)
        .add("staging_bytes", staging_bytes_)
        .add("resident_bytes", resident_bytes_)
        .add("first", first_.record())
        .add("later", later_.record());
  }

 private:
  struct Pulls {
    std::vector<Seconds> times;
    std::vector<Seconds> moving;
    Report report;
    std::uint64_t control_bytes = 0;
    std::uint64_t registry_bytes = UINT64_MAX;  ///< The least, since heartbeats count too.

    template <class Pull>
    void note(const Run& run, const Client& client, const Pull& pull) {
      const std::uint64_t control_before = client.counters().at("control_bytes");
      const std::uint64_t registry_before = run.registry_->counters().at("reply_bytes");
      const auto start = Clock::now();
      report = pull();
      times.emplace_back(Clock::now() - start);
      moving.push_back(report.transfer_seconds);
      control_bytes = client.counters().at("control_bytes") - control_before;
      registry_bytes =
          std::min(registry_bytes, run.registry_->counters().at("reply_bytes") - registry_before);
    }

    [[nodiscard]] Record record() const {
      return Record()
          .add("seconds", bench::median(times).count())
          .add("transfer_seconds", bench::median(moving).count())
          .add_traffic(report)
          .add("control_bytes", control_bytes)
          .add("registry_bytes", registry_bytes);
    }
  };

  void publish() {
    ++version_;
    for (const Trainer& trainer : trainers_) send(trainer.socket(), std::to_string(version_));
    for (const Trainer& trainer : trainers_) receive(trainer.socket());
  }

  const Job& job_;
  std::optional<Registry> registry_;
  std::deque<Trainer> trainers_;
  std::uint64_t version_ = 0;
  Pulls first_;
  Pulls later_;
  std::int64_t heap_bytes_ = 0;
  std::uint64_t staging_bytes_ = 0;
  std::int64_t resident_bytes_ = 0;
};

}  // namespace

Record measure_trainers(const std::string& transport, const std::string& memory,
                        std::int64_t columns) {
  const Job job{expert_model(64, columns),
                {.transports = {transport}, .token = make_private_token()},
                memory};
  Run few(job, 4);
  Run many(job, 64);
  few.start();
  many.start();
  // Half the columns of every tensor, so it reads from every shard.
  std::vector<Part> wanted = shard_model(job.model, layout::MeshLayout::parse("2:S(1)"), 0);
  for (Part& part : wanted) part.tensor = allocate_tensor(part.tensor.shape, DType::BFloat16);
  for (int round = 0; round < kRounds; ++round) {
    few.pull_versions(wanted);
    many.pull_versions(wanted);
  }
  return Record().add("keys", job.model.size()).add("few", few.record()).add("many", many.record());
}

}  // namespace shardwire::tools
