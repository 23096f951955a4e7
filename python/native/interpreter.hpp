// Crossing between the interpreter and the engine: the GIL, Ctrl-C, exceptions and fork.
#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "core/concurrency/this_process.hpp"
#include "core/fail.hpp"
#include "python/native/events.hpp"

namespace shardwire::python {

/// Runs `call` without the GIL. If a signal handler raises meanwhile, the call is cancelled.
void run_in_engine(const std::function<void()>& call);
/// Runs `call` with the GIL, from inside an engine call. What it raises comes out of that call.
void run_in_python(const std::function<void()>& call);
/// Runs `close` without the GIL, to its end whatever signal comes.
void run_closing(const std::function<void()>& close);

void translate_errors();

template <class Call>
auto in_engine(const Call& call) {
  if constexpr (std::is_void_v<decltype(call())>) {
    run_in_engine(std::cref(call));
  } else {
    std::optional<decltype(call())> result;
    run_in_engine([&] { result.emplace(call()); });
    return *std::move(result);
  }
}

/// An engine object that Python owns. A forked child has none of its threads and shares its
/// sockets, so there it is neither used nor closed nor destroyed.
template <class Object>
class Owned {
 public:
  explicit Owned(Object object) : object_(new Object(std::move(object))) {}
  Owned(Owned&&) noexcept = default;
  Owned& operator=(Owned&&) = delete;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  ~Owned() {
    if (!object_) return;
    if (inherited()) {
      std::construct_at(&object_);  // Forgets the object without destroying it.
    } else {
      run_closing([this] { object_.reset(); });
    }
  }

  Object* operator->() const {
    if (inherited()) invalid("this object belongs to the parent process; make a new one here");
    return object_.get();
  }

  void close(void (Object::*method)()) const {
    if (!inherited()) run_closing([&] { std::invoke(method, *object_); });
  }

 private:
  [[nodiscard]] bool inherited() const { return this_process() != process_; }

  std::unique_ptr<Object> object_;
  pid_t process_ = this_process();
};

}  // namespace shardwire::python
