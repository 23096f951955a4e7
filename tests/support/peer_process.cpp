#include "tests/support/peer_process.hpp"

#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <stdexcept>
#include <thread>
#include <vector>

#include "core/fail.hpp"

namespace shardwire::test {

PeerProcess::PeerProcess(const std::string& registry, const std::string& transport,
                         const std::string& device, std::int64_t staging_bytes) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_system("pair");
  socket_ = FileDescriptor(ends[0]);
  const FileDescriptor theirs(ends[1]);
  std::vector<std::string> arguments = {
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("test_peer"), registry,
      transport, device, std::to_string(staging_bytes)};
  std::vector<char*> pointers(arguments.size() + 1);
  for (std::size_t i = 0; i < arguments.size(); ++i) pointers[i] = arguments[i].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDOUT_FILENO);
  const int number = posix_spawn(&pid_, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (number != 0) fail_system("start test_peer", number);
}

PeerProcess::~PeerProcess() {
  if (pid_ == 0) return;
  // First, since a SIGCONT during the exit would undo the stop that LeakSanitizer waits for.
  thaw();
  // A clean exit lets the sanitizers check the peer too, and their verdict must not go unseen.
  ::shutdown(socket_.get(), SHUT_WR);
  int status = 0;
  ::waitpid(pid_, &status, 0);
  if (status != 0) std::abort();
}

void PeerProcess::send(const std::string& command) {
  const std::string line = command + '\n';
  if (::send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL) < 0) fail_system("command");
}

std::string PeerProcess::answer() {
  std::string line;
  for (char letter = 0; ::read(socket_.get(), &letter, 1) == 1; line += letter) {
    if (letter == '\n') return line;
  }
  throw std::runtime_error("test_peer has ended");
}

std::string PeerProcess::ask(const std::string& command) {
  send(command);
  return answer();
}

void PeerProcess::run(const std::string& command) {
  if (const std::string reply = ask(command); reply != "ok") {
    throw std::runtime_error(command + ": " + reply);
  }
}

void PeerProcess::keep_tensors_in(Storage storage) {
  run("storage " + std::to_string(static_cast<int>(storage)));
}

std::uint64_t PeerProcess::counter(const std::string& name) {
  return std::stoull(ask("counter " + name));
}

void PeerProcess::freeze() const {
  ::kill(pid_, SIGSTOP);
  await_frozen();
}

void PeerProcess::await_frozen() const {
  int status = 0;
  if (::waitpid(pid_, &status, WUNTRACED) != pid_ || !WIFSTOPPED(status)) {
    throw std::runtime_error("test_peer did not stop");
  }
}

void PeerProcess::thaw() const {
  ::kill(pid_, SIGCONT);
}

void PeerProcess::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(std::exchange(pid_, 0), nullptr, 0);
}

bool eventually(const std::function<bool()>& condition) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

std::int64_t count_own(const std::string& folder) {
  return std::distance(std::filesystem::directory_iterator("/proc/self/" + folder), {});
}

std::int64_t own_page_faults() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

}  // namespace shardwire::test
