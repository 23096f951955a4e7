#pragma once

#include <unistd.h>

#include <memory>
#include <utility>

#include "core/concurrency/reentry.hpp"
#include "core/log.hpp"

namespace shardwire {

/// The process that made an object. A forked child lacks the object's threads and shares its
/// memory files, so closing it there would hang the child and harm the parent.
class HomeProcess {
 public:
  [[nodiscard]] bool is_current() const { return ::getpid() == pid_; }

 private:
  pid_t pid_ = ::getpid();
};

/// Like make_shared, but a forked child leaves the object alone when it drops it.
template <class Object, class... Args>
std::shared_ptr<Object> make_process_bound(Args&&... args) {
  return {new Object(std::forward<Args>(args)...), [home = HomeProcess()](Object* object) {
            if (!home.is_current()) return;
            if (in_log_handler()) {
              run_in_background([object] { delete object; });
            } else {
              delete object;
            }
          }};
}

}  // namespace shardwire
