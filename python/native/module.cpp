// The engine's classes, with positional arguments. The package gives them names and defaults.

#include <bit>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "engine/read/group.hpp"
#include "net/address.hpp"
#include "net/auth/token.hpp"
#include "python/native/endpoint.hpp"
#include "python/native/interpreter.hpp"
#include "python/native/monitoring.hpp"
#include "python/native/pending_close.hpp"
#include "python/native/quantize.hpp"
#include "python/native/signature.hpp"
#include "python/native/values.hpp"
#include "shardwire/shardwire.hpp"

namespace shardwire::python {
namespace {

using Names = std::vector<std::string>;
using Parts = std::vector<Part>;
using Wanted = std::vector<std::pair<std::string, AnySlice>>;
using Version = std::optional<std::uint64_t>;
using DTypeName = std::optional<std::string>;

/// A Python function as one that the engine may call and drop on any thread.
template <class Result, class... Args>
std::function<Result(const Args&...)> callback(const nb::callable& function) {
  return [function = keep(function)](const Args&... args) {
    Result result;
    run_in_python([&] { result = nb::cast<Result>(nb::handle(function.get())(args...)); });
    return result;
  };
}

/// The same for a function, or None, that takes what `to_python` makes and returns nothing.
template <class Argument>
std::function<void(const Argument&)> listener(const std::optional<nb::callable>& function) {
  if (!function) return nullptr;
  return [function = keep(*function)](const Argument& argument) {
    run_in_python([&] { nb::handle(function.get())(to_python(argument)); });
  };
}

std::optional<DType> dtype_of(const DTypeName& name) {
  return name ? std::optional(parse_dtype(*name)) : std::nullopt;
}

std::vector<Request> requests_for(const Wanted& wanted, int gpu) {
  std::vector<Request> requests;
  requests.reserve(wanted.size());
  for (const auto& [key, slice] : wanted)
    requests.push_back({.key = key, .slice = slice, .device = {gpu}});
  return requests;
}

ReadOptions read_options(double timeout, const Streams& streams, bool verify) {
  return {.timeout = Seconds(timeout), .streams = streams_of(streams), .verify = verify};
}

/// `start` returns a function, which returns None until it has the numbers of all ranks.
AsyncAllGather all_gather_of(const nb::callable& start) {
  using Numbers = std::vector<std::int64_t>;
  return [start = keep(start)](const Numbers& mine) {
    PendingAllGather pending;
    run_in_python([&] {
      pending =
          callback<std::optional<Numbers>>(nb::cast<nb::callable>(nb::handle(start.get())(mine)));
    });
    return pending;
  };
}

using Extents = std::vector<std::pair<std::uintptr_t, std::size_t>>;

template <class Object>
bool serves(const Owned<Object>& self, const Extents& extents) {
  std::vector<std::span<const std::byte>> memory;
  memory.reserve(extents.size());
  for (const auto& [address, size] : extents)
    memory.emplace_back(std::bit_cast<const std::byte*>(address), size);
  return in_engine([&] { return self->serves(memory); });
}

template <class Result>
void bind_handle(nb::module_& module, const char* name) {
  using Self = Owned<Handle<Result>>;
  nb::class_<Self>(module, name)
      .def("wait",
           [](const Self& self, std::optional<double> timeout) {
             return to_python(
                 in_engine([&] { return self->wait(std::optional<Seconds>(timeout)); }));
           })
      .def("done",
           [](const Self& self, double timeout) {
             return in_engine([&] { return self->done(Seconds(timeout)); });
           })
      .def("fd", [](const Self& self) { return self->fd(); })
      .def("on_done",
           [](const Self& self, const nb::callable& function) {
             self->on_done([function = keep(function)] { call_later(function); });
           })
      .def("close", [](const Self& self) { self.close(&Handle<Result>::cancel); });
}

void bind_registry(nb::module_& module) {
  using Self = Owned<Registry>;
  nb::class_<Self> registry(module, "Registry");
  registry
      .def("__init__",
           [](Self* self, const std::string& listen, const std::string& token) {
             new (self) Self(in_engine([&] { return Self(Registry({listen, token})); }));
           })
      .def("address", [](const Self& self) { return self->address(); })
      .def("close", [](const Self& self) { self.close(&Registry::close); })
      .def("close_at_process_exit", [](const Self& self, double limit) {
        close_at_process_exit(*self.operator->(), Seconds(limit));
      });
  bind_meters(registry);
}

void bind_share(nb::module_& module) {
  using Self = Owned<Share>;
  nb::class_<Self>(module, "Share")
      .def("publish",
           [](const Self& self, std::uint64_t version, const Streams& streams) {
             in_engine([&] { self->publish(version, streams_of(streams)); });
           })
      .def("retract", [](const Self& self) { in_engine([&] { self->retract(); }); })
      .def("release", [](const Self& self) { in_engine([&] { self->release(); }); })
      .def("restore",
           [](const Self& self, const Streams& streams) {
             return in_engine([&] { return self->restore(streams_of(streams)); });
           })
      .def("serves", serves<Share>)
      .def("check_version",
           [](const Self& self, std::uint64_t version) { self->check_version(version); })
      .def("wait_pulled",
           [](const Self& self, std::int64_t readers, Version version, double timeout) {
             in_engine([&] {
               version ? self->wait_pulled(readers, *version, Seconds(timeout))
                       : self->wait_pulled(readers, Seconds(timeout));
             });
           })
      .def("version", [](const Self& self) { return self->version(); })
      .def("close", [](const Self& self) { self.close(&Share::close); });
}

void bind_volume(nb::module_& module) {
  using Self = Owned<Volume>;
  nb::class_<Self> volume(module, "Volume");
  volume
      .def("__init__",
           [](Self* self, const std::string& registry, const TransportOptions& transport,
              const std::string& listen, double patience) {
             const VolumeOptions options{transport, listen, Seconds(patience)};
             new (self) Self(in_engine([&] { return Self(Volume(registry, options)); }));
           })
      .def("put_batch",
           [](const Self& self, const Parts& parts, const std::map<std::string, nb::bytes>& values,
              Version version, bool copy, double timeout, const Streams& streams, bool digest) {
             std::map<std::string, std::span<const std::byte>> spans;
             for (const auto& [key, value] : values) {
               spans[key] = {static_cast<const std::byte*>(value.data()), value.size()};
             }
             in_engine([&] {
               self->put_batch(
                   parts, {version, copy, Seconds(timeout), streams_of(streams), digest}, spans);
             });
           })
      .def("empty",
           [](const Self& self, const Shape& shape, const std::string& dtype, int gpu) {
             return Memory(
                 Value{in_engine([&] { return self->empty(shape, parse_dtype(dtype), {gpu}); })});
           })
      .def("share",
           [](const Self& self, const std::string& name, const nb::callable& parts,
              const nb::callable& changed, std::int64_t rank, std::int64_t world_size,
              const DTypeName& dtype, const std::map<std::string, DTypeName>& overrides, bool copy,
              const std::string& run, double patience, bool digest, bool replace,
              const std::string& job, bool delta, std::int64_t max_snapshots,
              const std::optional<BlockFP8>& quantize, const std::optional<nb::callable>& group) {
             ShareOptions options{rank,          world_size, dtype_of(dtype),         {},
                                  copy,          run,        Seconds(patience),       digest,
                                  replace,       job,        callback<bool>(changed), delta,
                                  max_snapshots, quantize,   all_reduce_of(group)};
             for (const auto& [key, type] : overrides)
               options.dtype_overrides[key] = dtype_of(type);
             const PartsProvider provider = callback<Parts>(parts);
             return in_engine([&] { return Owned(self->share(name, provider, options)); });
           })
      .def("address", [](const Self& self) { return self->address(); })
      .def("close", [](const Self& self) { self.close(&Volume::close); });
  bind_meters(volume);
}

void bind_subscription(nb::module_& module) {
  using Self = Owned<Subscription>;
  nb::class_<Self>(module, "Subscription")
      .def("pull",
           [](const Self& self, const PullOptions& options) {
             return to_python(in_engine([&] { return self->pull(options); }));
           })
      .def("pull_async",
           [](const Self& self, const PullOptions& options) {
             return in_engine([&] { return Owned(self->pull_async(options)); });
           })
      .def("stage",
           [](const Self& self, const PullOptions& options, std::uint8_t memory) {
             return to_python(in_engine([&] { return self->stage(options, StageMemory{memory}); }));
           })
      .def("stage_async",
           [](const Self& self, const PullOptions& options, std::uint8_t memory) {
             return in_engine(
                 [&] { return Owned(self->stage_async(options, StageMemory{memory})); });
           })
      .def("commit",
           [](const Self& self, const Streams& streams) {
             return in_engine([&] { return self->commit(streams_of(streams)); });
           })
      .def("staged_version", [](const Self& self) { return self->staged_version(); })
      .def("version", [](const Self& self) { return self->version(); })
      .def("retract", [](const Self& self) { in_engine([&] { self->retract(); }); })
      .def("release", [](const Self& self) { in_engine([&] { self->release(); }); })
      .def("available",
           [](const Self& self, double timeout) {
             return in_engine([&] { return self->available(Seconds(timeout)); });
           })
      .def("serves", serves<Subscription>)
      .def("explain", [](const Self& self) { return self->explain(); })
      .def("close", [](const Self& self) { self.close(&Subscription::close); });
}

void bind_reads(nb::class_<Owned<Client>>& client) {
  using Self = Owned<Client>;
  client
      .def("fetch",
           [](const Self& self, const Wanted& wanted, int gpu, double timeout, bool verify) {
             return to_python(in_engine([&] {
               return self->fetch(requests_for(wanted, gpu), read_options(timeout, {}, verify));
             }));
           })
      .def("fetch_async",
           [](const Self& self, const Wanted& wanted, int gpu, double timeout, bool verify) {
             return in_engine([&] {
               return Owned(
                   self->fetch_async(requests_for(wanted, gpu), read_options(timeout, {}, verify)));
             });
           })
      .def("get_batch",
           [](const Self& self, const Parts& parts, double timeout, const Streams& streams,
              bool verify) {
             return to_python(in_engine(
                 [&] { return self->get_batch(parts, read_options(timeout, streams, verify)); }));
           })
      .def("get_batch_async",
           [](const Self& self, const Parts& parts, double timeout, const Streams& streams,
              bool verify) {
             return in_engine([&] {
               return Owned(self->get_batch_async(parts, read_options(timeout, streams, verify)));
             });
           })
      .def("subscribe",
           [](const Self& self, const std::string& name, const nb::callable& parts,
              const nb::callable& changed, const nb::callable& check, bool strict, bool reshare,
              double patience, bool cast, const std::optional<nb::callable>& load,
              std::optional<std::int64_t> staging_bytes, const std::optional<nb::callable>& on_keys,
              const std::optional<nb::callable>& on_agreed) {
             const PartsProvider provider = callback<Parts>(parts);
             const SubscribeOptions options{strict,
                                            reshare,
                                            Seconds(patience),
                                            callback<bool>(changed),
                                            callback<bool>(check),
                                            cast,
                                            listener<Parts>(load),
                                            staging_bytes,
                                            listener<KeyTypes>(on_keys),
                                            listener<Names>(on_agreed)};
             return in_engine([&] { return Owned(self->subscribe(name, provider, options)); });
           });
}

void bind_client(nb::module_& module) {
  using Self = Owned<Client>;
  nb::class_<Self> client(module, "Client");
  client
      .def("__init__",
           [](Self* self, const std::string& registry, const TransportOptions& transport,
              const std::string& method, double failover_after, const std::string& listen) {
             const ClientOptions options{transport, parse_method(method), Seconds(failover_after),
                                         listen};
             new (self) Self(in_engine([&] { return Self(Client(registry, options)); }));
           })
      .def("info",
           [](const Self& self, const std::string& key, double timeout) {
             return to_python(in_engine([&] { return self->info(key, Seconds(timeout)); }));
           })
      .def(
          "wait",
          [](const Self& self, const std::string& key, double timeout, std::uint64_t version) {
            return to_python(in_engine([&] { return self->wait(key, Seconds(timeout), version); }));
          })
      .def("exists",
           [](const Self& self, const std::string& key, double timeout) {
             return in_engine([&] { return self->exists(key, Seconds(timeout)); });
           })
      .def("list_keys",
           [](const Self& self, const std::string& prefix, double timeout) {
             const auto found = in_engine([&] { return self->list(prefix, Seconds(timeout)); });
             nb::list infos;
             for (const KeyInfo& info : found) infos.append(to_python(info));
             return infos;
           })
      .def("keys",
           [](const Self& self, const std::string& prefix, double timeout) {
             return in_engine([&] { return self->keys(prefix, Seconds(timeout)); });
           })
      .def("survey",
           [](const Self& self, const std::string& prefix, bool keys, double timeout) {
             return to_python(
                 in_engine([&] { return self->survey(prefix, {keys, Seconds(timeout)}); }));
           })
      .def("delete_key",
           [](const Self& self, const std::string& key, double timeout) {
             return in_engine([&] { return self->delete_key(key, Seconds(timeout)); });
           })
      .def("close", [](const Self& self) { self.close(&Client::close); });
  bind_meters(client);
  bind_reads(client);
}

void bind_options(nb::module_& module) {
  module.attr("VERSION") = SHARDWIRE_VERSION;
  module.attr("DEFAULT_TIMEOUT") = kDefaultTimeout.count();
  module.attr("DEFAULT_PATIENCE") = kDefaultPatience.count();
  module.attr("DEFAULT_FAILOVER_AFTER") = ClientOptions{}.failover_after.count();
  module.attr("DEFAULT_MAX_SNAPSHOTS") = kDefaultMaxSnapshots;
  module.attr("DEFAULT_STAGING_BYTES") = kDefaultStagingBytes;
  nb::class_<TransportOptions>(module, "TransportOptions")
      .def(nb::init<Names, Names, std::string, std::int64_t, bool>());
  nb::class_<PullOptions>(module, "PullOptions")
      .def("__init__", [](PullOptions* self, Version min_version, Version version, bool newer,
                          const std::optional<nb::callable>& group, double timeout,
                          const Streams& streams, bool verify, bool whole) {
        new (self) PullOptions{.min_version = min_version,
                               .version = version,
                               .read = read_options(timeout, streams, verify),
                               .newer = newer,
                               .async_group = group ? all_gather_of(*group) : nullptr,
                               .whole = whole};
      });
  module.def("abstain", [](const nb::callable& group) {
    const PullOptions options{.async_group = all_gather_of(group)};
    in_engine([&] { engine::Group(options).abstain(ErrorCode::InvalidArgument); });
  });
  module.def("resolve_token", net::resolve_token);
  module.def("host_identity", net::host_identity);
}

}  // namespace
}  // namespace shardwire::python

NB_MODULE(_native, module) {
  namespace python = shardwire::python;
  // Objects that the engine or a daemon thread holds at exit are left to the operating system.
  nanobind::set_leak_warnings(false);
  python::translate_errors();
  python::bind_events(module);
  python::bind_values(module);
  python::bind_signature(module);
  python::bind_options(module);
  python::bind_quantize(module);
  python::bind_monitoring(module);
  python::bind_handle<shardwire::Report>(module, "ReportHandle");
  python::bind_handle<shardwire::Fetched>(module, "FetchHandle");
  python::bind_registry(module);
  python::bind_share(module);
  python::bind_volume(module);
  python::bind_subscription(module);
  python::bind_client(module);
  python::bind_endpoint(module);
}
