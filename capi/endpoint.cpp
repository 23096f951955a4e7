// The Endpoint, for C.

#include "shardwire/endpoint.hpp"

#include <utility>
#include <vector>

#include "capi/handles.hpp"
#include "capi/options.hpp"
#include "capi/reports.hpp"

struct shardwire_batch {
  shardwire::Batch object;
};

namespace shardwire::capi {
namespace {

std::vector<RegionCopies> group_by_regions(std::span<const shardwire_copy> copies) {
  std::vector<RegionCopies> groups;
  const shardwire_copy* previous = nullptr;
  for (const shardwire_copy& given : copies) {
    if (previous == nullptr || given.local != previous->local || given.remote != previous->remote) {
      groups.push_back(
          {required(given.local, "local").object, required(given.remote, "remote").object});
    }
    previous = &given;
    StridedCopy copy{given.source_offset, given.destination_offset, given.run_length};
    for (const shardwire_loop& loop : array_of(given.loops, given.loop_count, "loops")) {
      copy.loops.push_back({loop.count, loop.source_stride, loop.destination_stride});
    }
    groups.back().copies.push_back(std::move(copy));
  }
  return groups;
}

shardwire_status prepare_batch(shardwire_endpoint* endpoint, const shardwire_copy* copies,
                               size_t count, bool write, const shardwire_call_options* options,
                               shardwire_batch** batch) {
  return guarded([&] {
    auto& result = required(batch, "batch");
    Endpoint& self = required(endpoint, "endpoint").object;
    const shardwire_call_options given = read_struct(options);
    const PrepareOptions chosen{method_named(given.method), timeout_of(given)};
    const auto groups = group_by_regions(array_of(copies, count, "copies"));
    result = new shardwire_batch{write ? self.prepare_write(groups, chosen)
                                       : self.prepare_read(groups, chosen)};
  });
}

PostOptions post_options(const shardwire_call_options* options) {
  const shardwire_call_options given = read_struct(options);
  PostOptions chosen{.timeout = timeout_of(given), .streams = streams_of(given)};
  chosen.notify = notification_of(given);
  return chosen;
}

}  // namespace

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_endpoint_create(const shardwire_options* options,
                                           shardwire_endpoint** endpoint) {
  return guarded([&] {
    auto& result = required(endpoint, "endpoint");
    const shardwire_options given = read_struct(options);
    EndpointOptions chosen{transport_options(given)};
    if (given.listen != nullptr) chosen.listen = given.listen;
    if (given.notification_bytes != 0) chosen.notification_bytes = given.notification_bytes;
    chosen.spin = Seconds(given.spin);
    result = new shardwire_endpoint{Endpoint(chosen)};
  });
}

const char* shardwire_endpoint_address(const shardwire_endpoint* endpoint) {
  return endpoint != nullptr ? endpoint->address.c_str() : "";
}

void shardwire_endpoint_close(shardwire_endpoint* endpoint) {
  close_object(endpoint);
}

void shardwire_endpoint_destroy(shardwire_endpoint* endpoint) {
  destroy(endpoint);
}

shardwire_status shardwire_register_memory(shardwire_endpoint* endpoint, void* data, size_t size,
                                           unsigned flags, shardwire_region** region) {
  return guarded([&] {
    auto& result = required(region, "region");
    Endpoint& self = required(endpoint, "endpoint").object;
    if (flags > (SHARDWIRE_REGION_WRITABLE | SHARDWIRE_REGION_CONSTANT)) {
      fail(ErrorCode::Unsupported, "the flags {:#x} are not known to this release", flags);
    }
    const RegionOptions options{.writable = (flags & SHARDWIRE_REGION_WRITABLE) != 0};
    const auto bytes = static_cast<std::int64_t>(size);
    result = new shardwire_region{
        (flags & SHARDWIRE_REGION_CONSTANT) != 0
            ? self.register_memory(static_cast<const void*>(data), bytes, options)
            : self.register_memory(data, bytes, options)};
  });
}

shardwire_status shardwire_region_descriptor(const shardwire_region* region,
                                             shardwire_bytes** descriptor) {
  return guarded([&] {
    auto& result = required(descriptor, "descriptor");
    result = new shardwire_bytes{required(region, "region").object.descriptor()};
  });
}

size_t shardwire_region_size(const shardwire_region* region) {
  return region != nullptr ? region->object.size() : 0;
}

bool shardwire_region_writable(const shardwire_region* region) {
  return region != nullptr && region->object.writable();
}

void shardwire_region_close(shardwire_region* region) {
  close_object(region);
}

void shardwire_region_destroy(shardwire_region* region) {
  destroy(region);
}

shardwire_status shardwire_import_region(shardwire_endpoint* endpoint, const void* descriptor,
                                         size_t size, shardwire_remote_region** remote) {
  return guarded([&] {
    auto& result = required(remote, "remote");
    const Endpoint& self = required(endpoint, "endpoint").object;
    result =
        new shardwire_remote_region{self.import_region(view_of(descriptor, size, "descriptor"))};
  });
}

size_t shardwire_remote_region_size(const shardwire_remote_region* remote) {
  return remote != nullptr ? remote->object.size() : 0;
}

bool shardwire_remote_region_writable(const shardwire_remote_region* remote) {
  return remote != nullptr && remote->object.writable();
}

const char* shardwire_remote_region_address(const shardwire_remote_region* remote) {
  return remote != nullptr ? remote->address.c_str() : "";
}

void shardwire_remote_region_destroy(shardwire_remote_region* remote) {
  delete remote;
}

shardwire_status shardwire_prepare_read(shardwire_endpoint* endpoint, const shardwire_copy* copies,
                                        size_t count, const shardwire_call_options* options,
                                        shardwire_batch** batch) {
  return prepare_batch(endpoint, copies, count, false, options, batch);
}

shardwire_status shardwire_prepare_write(shardwire_endpoint* endpoint, const shardwire_copy* copies,
                                         size_t count, const shardwire_call_options* options,
                                         shardwire_batch** batch) {
  return prepare_batch(endpoint, copies, count, true, options, batch);
}

shardwire_status shardwire_batch_post(shardwire_batch* batch, const shardwire_call_options* options,
                                      shardwire_transfer** transfer) {
  return guarded([&] {
    auto& result = required(transfer, "transfer");
    result = new shardwire_transfer{required(batch, "batch").object.post(post_options(options))};
  });
}

shardwire_status shardwire_batch_run(shardwire_batch* batch, const shardwire_call_options* options,
                                     shardwire_report* report) {
  return guarded([&] {
    const ReportOutput result(report);
    result.fill(required(batch, "batch").object.run(post_options(options)));
  });
}

void shardwire_batch_close(shardwire_batch* batch) {
  close_object(batch);
}

void shardwire_batch_destroy(shardwire_batch* batch) {
  destroy(batch);
}

shardwire_status shardwire_notify(shardwire_endpoint* endpoint, const char* address,
                                  const void* message, size_t size,
                                  const shardwire_call_options* options) {
  return guarded([&] {
    required(endpoint, "endpoint")
        .object.notify(required_text(address, "address"), view_of(message, size, "message"),
                       timeout_of(read_struct(options)));
  });
}

shardwire_status shardwire_take_notification(shardwire_endpoint* endpoint, double timeout,
                                             shardwire_bytes** message, shardwire_bytes** sender) {
  return guarded([&] {
    auto& result = required(message, "message");
    auto taken = required(endpoint, "endpoint").object.notifications(Seconds(timeout), 1);
    const auto field_of = [&](std::string Notification::* field) {
      return taken.empty() ? nullptr : new shardwire_bytes{std::move(taken.front().*field)};
    };
    result = field_of(&Notification::message);
    if (sender != nullptr) *sender = field_of(&Notification::sender);
  });
}

int shardwire_notification_fd(const shardwire_endpoint* endpoint) {
  return endpoint != nullptr ? endpoint->object.notification_fd() : -1;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
