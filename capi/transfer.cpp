// Calls in the background, for C.

#include "capi/handles.hpp"
#include "capi/parts.hpp"
#include "capi/reports.hpp"

namespace shardwire::capi {
namespace {

HandleBase& handle_of(shardwire_transfer* transfer) {
  return std::visit([](HandleBase& handle) -> HandleBase& { return handle; },
                    required(transfer, "transfer").handle);
}

const HandleBase& handle_of(const shardwire_transfer* transfer) {
  return handle_of(const_cast<shardwire_transfer*>(transfer));
}

}  // namespace

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_transfer_done(const shardwire_transfer* transfer, double timeout,
                                         bool* done) {
  return guarded([&] {
    bool& result = required(done, "done");
    result = handle_of(transfer).done(Seconds(timeout));
  });
}

shardwire_status shardwire_transfer_fd(const shardwire_transfer* transfer, int* fd) {
  return guarded([&] { required(fd, "fd") = handle_of(transfer).fd(); });
}

shardwire_status shardwire_transfer_on_done(shardwire_transfer* transfer,
                                            void (*callback)(void* context), void* context) {
  return guarded([&] {
    required(callback, "callback");
    handle_of(transfer).on_done([callback, context] { callback(context); });
  });
}

shardwire_status shardwire_transfer_wait(shardwire_transfer* transfer, shardwire_report* report) {
  return guarded([&] {
    const ReportOutput result(report);
    auto& handle = required(transfer, "transfer").handle;
    auto* fetch = std::get_if<Handle<Fetched>>(&handle);
    result.fill(fetch != nullptr ? fetch->wait().report : std::get<Handle<Report>>(handle).wait());
  });
}

shardwire_status shardwire_transfer_values(shardwire_transfer* transfer,
                                           const shardwire_values** values) {
  return guarded([&] {
    auto& result = required(values, "values");
    auto* fetch = std::get_if<Handle<Fetched>>(&required(transfer, "transfer").handle);
    if (fetch == nullptr) invalid("only a transfer from shardwire_fetch_async has values");
    result = hand_over(fetch->wait().values, values_to_c);
  });
}

void shardwire_transfer_cancel(shardwire_transfer* transfer) {
  if (transfer != nullptr) guarded([&] { handle_of(transfer).cancel(); });
}

void shardwire_transfer_destroy(shardwire_transfer* transfer) {
  delete transfer;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
