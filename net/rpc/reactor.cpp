// Asio is slow to compile, so no header includes it.
#include "net/rpc/reactor.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <utility>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/system/system_error.hpp>

#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"

namespace shardwire::net {
namespace {

namespace asio = boost::asio;

auto unless_aborted(std::function<void()> handler) {
  return [handler = std::move(handler)](const boost::system::error_code& error) {
    if (error != asio::error::operation_aborted) handler();
  };
}

thread_local bool runs_handlers = false;

/// Runs `loop` to its end, going on after a handler has thrown.
void run_handlers(const std::function<void()>& loop) {
  for (bool ended = false; !ended;) {
    try {
      loop();
      ended = true;
    } catch (...) {
      log(LogLevel::Warning, fmt::format("a background task failed: {}", current_error().what()));
    }
  }
}

}  // namespace

struct Reactor::Context {
  asio::io_context io;
  asio::executor_work_guard<asio::io_context::executor_type> keep_running{io.get_executor()};

  /// Asio opens its descriptors for the first timer or socket, and throws an exception of its own.
  Context() {
    try {
      const asio::steady_timer first{io};
    } catch (const boost::system::system_error& error) {
      fail_system("start an event loop", error.code().value());
    }
  }
};

Reactor::Reactor(unsigned threads) : thread_count_(threads), context_(std::make_shared<Context>()) {
  try {
    while (threads_.size() < threads) {
      threads_.push_back(start_thread("shardwire-io", [context = context_] {
        runs_handlers = true;
        run_handlers([&] { context->io.run(); });
      }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

Reactor::~Reactor() {
  stop();
}

void Reactor::post(std::function<void()> work) {
  asio::post(context_->io, std::move(work));
}

void Reactor::post_blocking(std::function<void()> work) {
  // NOLINTNEXTLINE(bugprone-use-after-move): a closed pool does not take it.
  if (!blocking_.submit(std::move(work))) post(std::move(work));
}

void Reactor::run_in_parallel(std::size_t count, std::int64_t helpers,
                              const std::function<void(std::size_t)>& work) {
  struct Shared {
    std::atomic<std::size_t> next = 0;
    std::size_t done = 0;
    std::mutex mutex;
    std::condition_variable finished;
  };
  const auto shared = std::make_shared<Shared>();
  // A helper that comes late finds nothing left, and so does not touch `work`.
  const auto help = [shared, count, work = &work] {
    std::size_t taken = 0;
    for (std::size_t i = shared->next++; i < count; i = shared->next++, ++taken) (*work)(i);
    const std::lock_guard lock(shared->mutex);
    shared->done += taken;
    shared->finished.notify_all();
  };
  // One thread at least stays free to answer readers.
  const std::int64_t spare = std::min<std::int64_t>(usable_processors(), thread_count_) - 1;
  for (std::int64_t i = 0; i < std::min(helpers, spare); ++i) post(help);
  help();
  std::unique_lock lock(shared->mutex);
  shared->finished.wait(lock, [&] { return shared->done == count; });
}

bool Reactor::is_this_thread() {
  return runs_handlers;
}

void Reactor::stop() {
  blocking_.close();
  context_->io.stop();
  const std::lock_guard lock(stop_mutex_);
  if (threads_.empty()) return;
  for (std::thread& thread : std::exchange(threads_, {})) join_or_detach(thread);
  // Queued work may own sockets, which own the context: running it breaks that cycle.
  context_->io.restart();
  run_handlers([this] { context_->io.poll(); });
  context_->io.stop();
}

struct Watch::State {
  std::shared_ptr<Reactor::Context> context;
  FileDescriptor socket;
  std::mutex mutex;
  asio::posix::stream_descriptor descriptor{context->io};
};

Watch::Watch(Reactor& reactor, FileDescriptor socket)
    : fd_(socket.get()), state_(new State{reactor.context_, std::move(socket)}) {
  boost::system::error_code error;
  if (state_->descriptor.assign(fd_, error)) fail_system("watch a socket", error.value());
}

// This cancels the waits, and leaves the closing to the FileDescriptor.
Watch::~Watch() {
  state_->descriptor.release();
}

void Watch::when_readable(std::function<void()> handler) {
  const std::lock_guard lock(state_->mutex);
  state_->descriptor.async_wait(asio::posix::descriptor_base::wait_read,
                                unless_aborted(std::move(handler)));
}

void Watch::when_writable(std::function<void()> handler) {
  const std::lock_guard lock(state_->mutex);
  state_->descriptor.async_wait(asio::posix::descriptor_base::wait_write,
                                unless_aborted(std::move(handler)));
}

struct Timer::State {
  std::shared_ptr<Reactor::Context> context;
  asio::steady_timer timer{context->io};
};

Timer::Timer(Reactor& reactor, Clock::duration delay, std::function<void()> handler)
    : state_(new State{reactor.context_}) {
  state_->timer.expires_after(delay);
  state_->timer.async_wait(unless_aborted(std::move(handler)));
}

Timer::~Timer() = default;

}  // namespace shardwire::net
