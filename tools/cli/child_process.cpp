#include "tools/cli/child_process.hpp"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "core/fail.hpp"

namespace shardwire::tools {

ChildProcess::ChildProcess(std::string subcommand) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_system("create a socket pair");
  }
  socket_ = FileDescriptor(ends[0]);
  const FileDescriptor child_end(ends[1]);

  std::string program = "shardwire";
  const std::array<char*, 3> arguments = {program.data(), subcommand.data(), nullptr};
  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_adddup2(&files, child_end.get(), STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&files, child_end.get(), STDOUT_FILENO);
  // In a process group of its own, so that Ctrl-C reaches only the parent, which ends things in
  // order.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error =
      ::posix_spawn(&pid_, "/proc/self/exe", &files, &attributes, arguments.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  if (error != 0) fail_system("start a process", error);
}

ChildProcess::~ChildProcess() {
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

void ChildProcess::send(std::string_view input) {
  while (!input.empty()) {
    const ssize_t count = ::send(socket_.get(), input.data(), input.size(), MSG_NOSIGNAL);
    if (count < 0) fail_system("write to a child process");
    input.remove_prefix(count);
  }
  ::shutdown(socket_.get(), SHUT_WR);
}

std::string ChildProcess::read_line(const Deadline& deadline, std::string_view activity) {
  constexpr int kMillisecondsBetweenChecks = 50;
  std::string line;
  while (true) {
    deadline.check(activity);
    pollfd readable{.fd = socket_.get(), .events = POLLIN};
    if (::poll(&readable, 1, kMillisecondsBetweenChecks) <= 0) continue;
    char letter = 0;
    if (::recv(socket_.get(), &letter, 1, 0) <= 0) return {};
    if (letter == '\n') return line;
    line += letter;
  }
}

}  // namespace shardwire::tools
