#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "shardwire/export.h"
#include "shardwire/options.hpp"

namespace shardwire {

namespace endpoint {
class BatchCore;
}
namespace engine {
class ClientCore;
}
class Task;

/// What a `Handle` does whatever its result.
class SHARDWIRE_API HandleBase {
 public:
  HandleBase(HandleBase&& other) noexcept = default;
  HandleBase& operator=(HandleBase&& other) noexcept;
  HandleBase(const HandleBase&) = delete;
  HandleBase& operator=(const HandleBase&) = delete;
  ~HandleBase();

  /// Whether the call ends within `timeout`. The call goes on either way.
  [[nodiscard]] bool done(Seconds timeout = Seconds{0}) const;
  /// Ends the call. Once this returns, the destination no longer changes.
  void cancel();
  /// Runs `callback` once the call has ended: on its thread, or here if it already has.
  void on_done(std::function<void()> callback);
  /// For poll or epoll: readable once the call has ended, and open until the handle is destroyed.
  [[nodiscard]] int fd() const;

 protected:
  HandleBase(std::shared_ptr<void> owner, std::shared_ptr<Task> task)
      : owner_(std::move(owner)), task_(std::move(task)) {}
  void finish(std::optional<Seconds> timeout);

 private:
  std::shared_ptr<void> owner_;
  std::shared_ptr<Task> task_;
};

/// A call that runs in the background. Destroying the handle cancels the call.
template <class Result>
class Handle : public HandleBase {
 public:
  /// The call's result, or its error. Past `timeout` it cancels the call and throws Timeout.
  Result wait(std::optional<Seconds> timeout = std::nullopt) {
    const auto result = result_;  // An `on_done` may destroy the handle.
    finish(timeout);
    return *result;
  }

 private:
  friend class endpoint::BatchCore;
  friend class engine::ClientCore;
  Handle(std::shared_ptr<void> owner, std::shared_ptr<Task> task, std::shared_ptr<Result> result)
      : HandleBase(std::move(owner), std::move(task)), result_(std::move(result)) {}

  std::shared_ptr<Result> result_;
};

}  // namespace shardwire
