#include "tests/tools/command.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <sstream>
#include <stdexcept>
#include <utility>

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>

#include "core/concurrency/deadline.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "tests/tools/files.hpp"

namespace shardwire::test {
namespace {

std::string contents(const FileDescriptor& file) {
  return read_file(fmt::format("/proc/self/fd/{}", file.get()));
}

Fields parse_fields(const std::string& line) {
  const boost::json::value object = boost::json::parse(line);
  Fields fields;
  for (const auto& member : object.as_object()) {
    const boost::json::value& value = member.value();
    fields[member.key()] =
        value.is_string() ? std::string(value.get_string()) : boost::json::serialize(value);
  }
  return fields;
}

pid_t start(Arguments words, const std::function<void()>& prepare) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);

  const pid_t pid = ::fork();
  if (pid < 0) fail_system("fork");
  if (pid > 0) return pid;
  prepare();
  ::execv(pointers.front(), pointers.data());
  ::_exit(127);
}

}  // namespace

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<Fields> CommandResult::records() const {
  if (status != 0) throw std::runtime_error(fmt::format("status {}: {}", status, err));
  std::vector<Fields> all;
  std::istringstream lines(out);
  for (std::string line; std::getline(lines, line);) all.push_back(parse_fields(line));
  return all;
}

Fields CommandResult::record() const {
  const std::vector<Fields> all = records();
  if (all.size() != 1) throw std::runtime_error("expected one line, not: " + out);
  return all.front();
}

Command::Command(const Arguments& arguments, const std::function<void()>& prepare)
    : out_(::memfd_create("out", MFD_CLOEXEC)),
      err_(::memfd_create("err", MFD_CLOEXEC)),
      pid_(start(Arguments{SHARDWIRE_COMMAND} + arguments, [&] {
        ::prctl(PR_SET_PDEATHSIG, SIGKILL);
        ::dup2(out_.get(), STDOUT_FILENO);
        ::dup2(err_.get(), STDERR_FILENO);
        if (prepare) prepare();
      })) {}

Command::~Command() {
  if (pid_ == 0) return;
  signal(SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

bool Command::has_ended() const {
  siginfo_t info{};
  return ::waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

std::string Command::ready_address() {
  wait_until("a ready line", [&] { return contents(out_).ends_with('\n') || has_ended(); });
  std::string line = contents(out_);
  if (line.empty()) throw std::runtime_error("the command ended early: " + contents(err_));
  line.pop_back();
  return line.starts_with('{') ? parse_fields(line).at("address")
                               : line.substr(line.rfind(' ') + 1);
}

void Command::signal(int number) const {
  if (pid_ > 0) ::kill(pid_, number);
}

CommandResult Command::wait() {
  wait_until("the command to end", [&] { return has_ended(); });
  int status = 0;
  rusage usage{};
  ::wait4(std::exchange(pid_, 0), &status, 0, &usage);
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
          .out = contents(out_),
          .err = contents(err_),
          .peak_memory = usage.ru_maxrss * kKiB};
}

CommandResult run_command(const Arguments& arguments) {
  return Command(arguments).wait();
}

void wait_until(const std::string& what, const std::function<bool()>& condition) {
  const Deadline deadline(Seconds{200});
  while (!condition()) {
    deadline.check("waiting for " + what);
    deadline.sleep(Seconds{0.01});
  }
}

}  // namespace shardwire::test
