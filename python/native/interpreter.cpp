#include "python/native/interpreter.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <exception>

#include "core/concurrency/deadline.hpp"
#include "core/immovable.hpp"
#include "python/native/values.hpp"

namespace shardwire::python {
namespace {

/// Unlike nb::python_error, it can be destroyed without the GIL.
struct RaisedInPython : std::exception {
  explicit RaisedInPython(Reference raised) : exception(std::move(raised)) {}
  [[nodiscard]] const char* what() const noexcept override { return "Python raised an exception"; }

  Reference exception;
};

/// An exiting interpreter ends any other thread that wants the GIL by unwinding it, which C++
/// frames do not survive. Such a thread sleeps here instead. Catching the unwinding would abort a
/// thread that is handling an exception.
class SleepIfEnded : Immovable {
 public:
  ~SleepIfEnded() {
    if (dismissed_ || std::uncaught_exceptions() != exceptions_) return;
    while (true) ::pause();
  }
  void dismiss() { dismissed_ = true; }

 private:
  int exceptions_ = std::uncaught_exceptions();
  bool dismissed_ = false;
};

/// Runs `step`, and returns what it throws.
template <class Step>
std::exception_ptr caught(const Step& step) {
  try {
    SleepIfEnded guard;
    step();
    guard.dismiss();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

std::exception_ptr caught_without_gil(const std::function<void()>& call) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr failure = caught(call);
  caught([state] {
    PyEval_RestoreThread(state);
    const nb::error_scope unwinding;  // A destructor may run while an exception is on its way.
    release_dropped();
  });
  return failure;
}

bool is_main_thread() {
  // The thread that forks becomes the child's main one.
  thread_local pid_t asked_in = 0;
  thread_local bool is_main = false;
  if (std::exchange(asked_in, this_process()) != this_process())
    is_main = ::syscall(SYS_gettid) == asked_in;
  return is_main;
}

void run_signal_handlers() {
  run_in_python([] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

void raise(nb::handle exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
}

void raise(const Error& error) {
  const nb::tuple arguments =
      nb::make_tuple(text(to_string(error.code())), text(error.what()), error.partial());
  nb::object make;
  nb::object exception;
  // Python code runs here, so the thread may never get the GIL back. Nothing may be freed then.
  const std::exception_ptr failure = caught([&] {
    make = nb::module_::import_("shardwire._errors").attr("from_engine");
    exception = nb::steal(PyObject_CallObject(make.ptr(), arguments.ptr()));
  });
  if (failure) std::rethrow_exception(failure);
  if (exception.is_valid()) raise(exception);
}

}  // namespace

void run_in_engine(const std::function<void()>& call) {
  std::exception_ptr interrupt;
  const std::exception_ptr failure = caught_without_gil([&] {
    std::optional<InterruptScope> scope;
    // Only the main thread runs signal handlers.
    if (is_main_thread()) {
      scope.emplace([&] {
        if (!interrupt) interrupt = caught(run_signal_handlers);
        return interrupt != nullptr;
      });
    }
    call();
  });
  if (interrupt || failure) std::rethrow_exception(interrupt ? interrupt : failure);
}

void run_in_python(const std::function<void()>& call) {
  PyGILState_STATE state{};
  const std::exception_ptr failure = caught([&] {
    state = PyGILState_Ensure();
    try {
      call();
    } catch (const nb::python_error& error) {
      throw RaisedInPython(keep(error.value()));
    }
  });
  PyGILState_Release(state);
  if (failure) std::rethrow_exception(failure);
}

void run_closing(const std::function<void()>& close) {
  if (const std::exception_ptr failure = caught_without_gil(close)) std::rethrow_exception(failure);
}

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& failure, void*) {
    try {
      std::rethrow_exception(failure);
    } catch (const RaisedInPython& error) {
      raise(error.exception.get());
    } catch (const Error& error) {
      raise(error);
    }
  });
}

}  // namespace shardwire::python
