// test_peer REGISTRY TRANSPORT DEVICE STAGING_BYTES: answers each line of input with one line.
//
// PART is "KEY ROWS COLUMNS LAYOUT RANK", and MEMORY is copy, caller or volume. A tensor of a
// share is filled with its version as the seed.
//
//   storage NUMBER                   later tensors lie in that test::Storage
//   put PART MEMORY VERSION          the seed is the version
//   put_many COUNT PART MEMORY       keys KEY0, KEY1, ... in one batch, with their number as seed
//   share PART MEMORY PATIENCE RUN   the share "model"; RUN may be "-"
//   update FIRST LAST                publishes those versions without pause
//   subscribe PART
//   pull MIN_VERSION                 answers with the version, once checked
//   pull_until LAST                  pulls ever newer versions; answers with how many
//   get PART SEED                    answers with the method, and whether any byte was read again
//   freeze_in_next_read              stops this process after the first bytes have landed
//   forbid_process_reads
//   counter NAME
//   registry                         starts one, and answers with its address
//   page_faults                      answers with how many this process has had
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <iostream>
#include <optional>
#include <sstream>
#include <utility>

#include "core/fail.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/seccomp.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

void forbid_process_reads() {
  deny_system_call(SYS_process_vm_readv, SECCOMP_FILTER_FLAG_TSYNC);
}

class Peer {
 public:
  Peer(std::string registry, TransportOptions options)
      : registry_(std::move(registry)), options_(std::move(options)) {}

  std::string obey(const std::string& line) {
    words_ = std::istringstream(line);
    const auto command = next<std::string>();
    if (command == "pull") return std::to_string(pull(next<std::uint64_t>()));
    if (command == "pull_until") return pull_until(next<std::uint64_t>());
    if (command == "get") return get();
    if (command == "registry") return own_registry_.emplace().address();
    if (command == "page_faults") return std::to_string(own_page_faults());
    if (command == "counter") return std::to_string(volume().counters().at(next<std::string>()));
    if (command == "put") {
      put();
    } else if (command == "storage") {
      storage_ = static_cast<Storage>(next<int>());
    } else if (command == "put_many") {
      put_many();
    } else if (command == "share") {
      share();
    } else if (command == "update") {
      update();
    } else if (command == "subscribe") {
      part_ = next_part();
      subscription_ = client().subscribe("model", {part_});
    } else if (command == "freeze_in_next_read") {
      freeze_ = true;
    } else if (command == "forbid_process_reads") {
      forbid_process_reads();
    } else {
      invalid("unknown command {}", command);
    }
    return "ok";
  }

 private:
  template <class Value>
  Value next() {
    Value value{};
    if (!(words_ >> value)) invalid("the command is cut short");
    return value;
  }

  Part next_part() {
    const auto key = next<std::string>();
    const Shape shape = {next<std::int64_t>(), next<std::int64_t>()};
    const auto layout = next<std::string>();
    const MeshSlice slice = rank_slice(layout, next<std::int64_t>(), shape);
    return {key, blank_tensor(local_shape(slice, shape), storage_), slice, shape};
  }

  Part placed(Part part, const std::string& memory) {
    const Shape shape = part.tensor.shape;
    part.tensor = memory == "volume"
                      ? volume().empty(shape, DType::Int32, device_of(part.tensor.data))
                      : blank_tensor(shape, storage_);
    return part;
  }

  Volume& volume() {
    return volume_ ? *volume_ : volume_.emplace(registry_, VolumeOptions{options_});
  }
  Client& client() {
    return client_ ? *client_ : client_.emplace(registry_, ClientOptions{options_});
  }

  void put() {
    const Part form = next_part();
    const auto memory = next<std::string>();
    const auto version = next<std::uint64_t>();
    const Part part = placed(form, memory);
    fill(part, version);
    volume().put(part, {.version = version, .copy = memory == "copy"});
  }

  void put_many() {
    const auto count = next<int>();
    const Part form = next_part();
    const auto memory = next<std::string>();
    std::vector<Part> parts;
    for (int i = 0; i < count; ++i) {
      parts.emplace_back(placed(form, memory)).key += std::to_string(i);
      fill(parts.back(), i);
    }
    volume().put_batch(parts, {.copy = memory == "copy"});
  }

  void share() {
    const Part form = next_part();
    const auto memory = next<std::string>();
    part_ = placed(form, memory);
    const auto& slice = std::get<MeshSlice>(part_.slice);
    ShareOptions options{.copy = memory == "copy", .patience = Seconds(next<double>())};
    for (std::size_t dim = 0; dim < slice.mesh.size(); ++dim) {
      options.rank = (options.rank * slice.mesh[dim]) + slice.coordinate[dim];
      options.world_size *= slice.mesh[dim];
    }
    if (const auto run = next<std::string>(); run != "-") options.run = run;
    share_ = volume().share("model", {part_}, options);
  }

  void update() {
    auto version = next<std::uint64_t>();
    for (const auto last = next<std::uint64_t>(); version <= last; ++version) {
      share_->update(version, [&] { fill(part_, version); });
    }
  }

  ReadOptions read_options() {
    return {.timeout = Seconds(120), .progress = [this](auto, auto) {
              if (std::exchange(freeze_, false)) static_cast<void>(std::raise(SIGSTOP));
            }};
  }

  std::uint64_t pull(std::uint64_t min_version) {
    const Report report = subscription_->pull({.min_version = min_version, .read = read_options()});
    if (!holds(part_, report.version)) invalid("version {} has wrong weights", report.version);
    return report.version;
  }

  std::string pull_until(std::uint64_t last) {
    int pulls = 0;
    for (std::uint64_t version = 0; version < last; ++pulls) version = pull(version + 1);
    return std::to_string(pulls);
  }

  std::string get() {
    const Part part = next_part();
    const Report report = client().get(part, read_options());
    if (!holds(part, next<std::uint64_t>())) invalid("'{}' has wrong bytes", part.key);
    return report.method + (report.wire_bytes > report.useful_bytes ? " again" : "");
  }

  std::string registry_;
  TransportOptions options_;
  std::istringstream words_;
  Storage storage_ = Storage::Host;
  bool freeze_ = false;
  Part part_;
  std::optional<Registry> own_registry_;
  std::optional<Volume> volume_;
  std::optional<Client> client_;
  std::optional<Share> share_;
  std::optional<Subscription> subscription_;
};

}  // namespace
}  // namespace shardwire::test

int main(int count, char** arguments) {
  if (count != 5) return 2;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Where Yama is on, a sibling could otherwise not use process_vm_readv.
  ::prctl(PR_SET_PTRACER, ::getppid());
  const std::vector<std::string> words(arguments, arguments + count);
  shardwire::TransportOptions options{.transports = {words[2]},
                                      .staging_bytes = std::stol(words[4])};
  if (!words[3].empty()) options.devices = {words[3]};
  shardwire::test::Peer peer(words[1], options);
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << peer.obey(line);
    } catch (...) {
      const shardwire::Error error = shardwire::current_error();
      std::cout << to_string(error.code()) << ": " << error.what();
    }
    std::cout << '\n' << std::flush;
  }
}
