#include "python/native/signature.hpp"

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

namespace shardwire::python {
namespace {

namespace nb = nanobind;

/// Such a string has its hash at hand, and equals a dict's key by its address.
nb::object interned(const char* name) {
  PyObject* string = PyUnicode_InternFromString(name);
  if (string == nullptr) throw nb::python_error();
  return nb::steal(string);
}

/// Visits a torch.nn.Module in the order of `state_dict()`, and runs no Python code.
class ModuleWalk {
 public:
  /// False if it or one below it lacks nn.Module's dicts, or has a `state_dict` of its own.
  // NOLINTNEXTLINE(misc-no-recursion): the depth is bounded.
  bool visit(PyObject* module, int depth = 0) {
    const nb::object fields = nb::steal(PyObject_GenericGetDict(module, nullptr));
    if (!fields.is_valid()) throw nb::python_error();
    const auto field = [&](const nb::object& name) {
      return PyDict_GetItemWithError(fields.ptr(), name.ptr());
    };
    if (depth > kDeepest || field(state_dict_) != nullptr || field(save_) != nullptr) return false;
    const std::array dicts{field(pre_hooks_), field(post_hooks_), field(parameters_),
                           field(buffers_), field(modules_)};
    // A large model is not in the cache, and these misses are most of the walk's time.
    for (const PyObject* dict : dicts) __builtin_prefetch(dict);
    const auto [pre_hooks, post_hooks, parameters, buffers, modules] = dicts;
    classes_.add(nb::handle(module).type());

    const auto add_hook = [&](PyObject* /*id*/, PyObject* hook) {
      hooks_.append(nb::handle(hook));
      return true;
    };
    const auto add_tensor = [&](PyObject* name, PyObject* tensor) {
      names_.append(nb::handle(name));
      tensors_.append(nb::handle(tensor));
      return true;
    };
    const auto add_buffer = [&](PyObject* name, PyObject* buffer) {
      PyObject* unsaved = field(unsaved_);
      if (unsaved == nullptr || PyAnySet_Check(unsaved) == 0) return false;
      return PySet_Contains(unsaved, name) == 1 || add_tensor(name, buffer);
    };
    // NOLINTNEXTLINE(misc-no-recursion)
    const auto add_child = [&](PyObject* name, PyObject* child) {
      names_.append(nb::handle(name));
      return visit(child, depth + 1);
    };
    return each(pre_hooks, add_hook) && each(post_hooks, add_hook) &&
           section(parameters, add_tensor) && section(buffers, add_buffer) &&
           section(modules, add_child);
  }

  [[nodiscard]] nb::tuple result() const {
    return nb::make_tuple(names_, tensors_, classes_, hooks_);
  }

 private:
  /// Ends the walk of a module that contains itself.
  static constexpr int kDeepest = 256;

  template <class Visit>
  // NOLINTNEXTLINE(misc-no-recursion)
  bool each(PyObject* dict, const Visit& visit) const {
    if (dict == nullptr) return false;
    if (!PyDict_CheckExact(dict) && !nb::handle(dict).type().is(ordered_dict_)) return false;
    if (PyDict_Size(dict) == 0) return true;
    const nb::object alive = nb::borrow(dict);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value) != 0;) {
      if (value != Py_None && !visit(key, value)) return false;
    }
    return true;
  }

  /// A None follows each dict's names, so that the list tells the tree.
  template <class Visit>
  // NOLINTNEXTLINE(misc-no-recursion)
  bool section(PyObject* dict, const Visit& visit) {
    if (!each(dict, visit)) return false;
    names_.append(nb::none());
    return true;
  }

  nb::list names_;
  nb::list tensors_;
  nb::set classes_;
  nb::list hooks_;
  nb::object ordered_dict_ = nb::module_::import_("collections").attr("OrderedDict");
  nb::object parameters_ = interned("_parameters");
  nb::object buffers_ = interned("_buffers");
  nb::object unsaved_ = interned("_non_persistent_buffers_set");
  nb::object modules_ = interned("_modules");
  nb::object pre_hooks_ = interned("_state_dict_pre_hooks");
  nb::object post_hooks_ = interned("_state_dict_hooks");
  nb::object state_dict_ = interned("state_dict");
  nb::object save_ = interned("_save_to_state_dict");
};

/// `TensorOffsets` of `_tensors/tracking.py`.
using Offsets = std::array<std::size_t, 9>;

constexpr std::size_t kWord = sizeof(std::uint64_t);
constexpr std::size_t kWordsOfMatrix = 11;

/// By how many tensors prefetching leads. The loop's time is nearly all cache misses.
constexpr std::size_t kAhead = 8;

void prefetch(std::uintptr_t address) {
  __builtin_prefetch(std::bit_cast<const void*>(address));
}

template <class Field = std::uint64_t>
std::uint64_t field_at(std::uintptr_t address) {
  return *std::bit_cast<const Field*>(address);
}

/// Every field of these torch tensors that says where their values lie, and in which form.
nb::bytes tensor_fields(const nb::list& tensors, const nb::type_object& tensor_class,
                        const Offsets& offsets) {
  const auto [cdata, data, size, storage, rank, strides, offset, dtype, keys] = offsets;
  const std::size_t sizes = rank + kWord;
  const std::uint64_t most_inline_dims = (strides - sizes) / kWord;

  auto* base = reinterpret_cast<PyTypeObject*>(tensor_class.ptr());
  std::vector<std::uintptr_t> impls(tensors.size());
  for (std::size_t i = 0; i < impls.size(); ++i) {
    // Under the stable ABI, nanobind's iterator would write to each tensor's reference count.
    PyObject* tensor = PyList_GetItem(tensors.ptr(), static_cast<Py_ssize_t>(i));
    if (PyObject_TypeCheck(tensor, base) == 0) throw nb::type_error("not a torch tensor");
    impls[i] = field_at(std::bit_cast<std::uintptr_t>(tensor) + cdata);
  }

  std::vector<std::uint64_t> words;
  words.reserve(kWordsOfMatrix * impls.size());
  for (std::size_t i = 0; i < impls.size(); ++i) {
    if (i + (2 * kAhead) < impls.size()) {
      for (const std::size_t at : {storage, rank, strides, keys})
        prefetch(impls[i + (2 * kAhead)] + at);
      prefetch(field_at(impls[i + kAhead] + storage) + data);
      prefetch(field_at(impls[i + kAhead] + storage) + size);
    }
    const std::uintptr_t impl = impls[i];
    const std::uint64_t memory = field_at(impl + storage);
    const std::uint64_t dims = field_at(impl + rank);
    words.push_back(memory);
    if (memory == 0) continue;  // As in a sparse tensor, which is refused whatever its form.
    for (const std::uint64_t word :
         {field_at(memory + data), field_at(memory + size), field_at(impl + offset),
          field_at<std::uint16_t>(impl + dtype), field_at(impl + keys), dims}) {
      words.push_back(word);
    }
    if (dims > most_inline_dims) {
      const nb::object tensor = tensors[i];
      for (const nb::object& numbers : {tensor.attr("size")(), tensor.attr("stride")()}) {
        for (const nb::handle number : numbers) words.push_back(nb::cast<std::uint64_t>(number));
      }
      continue;
    }
    for (std::size_t at = 0; at < dims * kWord; at += kWord) {
      words.push_back(field_at(impl + sizes + at));
      words.push_back(field_at(impl + strides + at));
    }
  }
  return nb::bytes(words.data(), words.size() * kWord);
}

}  // namespace

void bind_signature(nb::module_& module) {
  module.def("walk_module", [](nb::handle root) -> std::optional<nb::tuple> {
    ModuleWalk walk;
    if (!walk.visit(root.ptr())) return std::nullopt;
    return walk.result();
  });
  module.def("tensor_fields", tensor_fields);
}

}  // namespace shardwire::python
