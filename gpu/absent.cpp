// Stands in for everything that calls the driver, in a build without the CUDA toolkit.
#include "core/fail.hpp"
#include "gpu/copy.hpp"
#include "gpu/digest.hpp"
#include "gpu/ipc.hpp"
#include "gpu/quantize.hpp"
#include "gpu/streams.hpp"

namespace shardwire {

Device device_of(const void*) {
  return {};
}

namespace gpu {
namespace {

[[noreturn]] void fail_absent() {
  fail(ErrorCode::Unsupported,
       "this shardwire was built without GPU support; build it with nvcc 12 or later on PATH");
}

}  // namespace

const std::vector<DeviceFacts>& devices() {
  fail_absent();
}
const DeviceFacts& facts_of(Device) {
  fail_absent();
}
void flush_remote_writes(Device) {
  fail_absent();
}

Allocation find_allocation(const std::byte*, std::int64_t) {
  fail_absent();
}
bool still_allocated(const Allocation&) {
  fail_absent();
}
std::shared_ptr<std::byte> allocate(Device, std::int64_t) {
  fail_absent();
}
void clear(Device, std::byte*, std::int64_t) {
  fail_absent();
}
void prepare_for_nic(const Allocation&) {
  fail_absent();
}
Dmabuf export_dmabuf(const Allocation&) {
  fail_absent();
}
PinnedPages::PinnedPages(Device, std::byte*, std::int64_t) {
  fail_absent();
}
// NOLINTNEXTLINE(readability-convert-member-functions-to-static): the real one is not.
std::byte* PinnedPages::on(Device) const {
  fail_absent();
}

Bytes export_block(const Allocation&) {
  fail_absent();
}
FileDescriptor export_chunk(Device, std::byte*) {
  fail_absent();
}
Imported open_block(Device, const Uuid&, ByteSpan) {
  fail_absent();
}
Imported open_chunks(Device, const Uuid&, std::span<const std::int64_t>,
                     const std::function<std::vector<FileDescriptor>(std::size_t)>&) {
  fail_absent();
}
Imported open_own(Device, const Allocation&) {
  fail_absent();
}

Device user_of(const void*) {
  return {};
}
Events record_events(const std::set<Device>&, const CudaStreams&) {
  return {};
}
void await_streams(const std::set<Device>& gpus, const CudaStreams&, const Deadline&,
                   const Events&) {
  if (!gpus.empty()) fail_absent();
}
void run_on_own_stream(Device, const std::function<void(void*)>&) {
  fail_absent();
}
void prepare_kernel(Device) {
  fail_absent();
}
void release_idle_tables() {}
void run_copies(Device, std::span<const Copy>) {
  fail_absent();
}
void add_digests(Device, std::span<const PlacedBytes>, std::span<std::uint64_t>) {
  fail_absent();
}
void add_hashes(Device, std::span<const Window>, std::uint32_t, std::span<std::uint64_t>) {
  fail_absent();
}
std::uint64_t fill_delta(Device, const Delta&) {
  fail_absent();
}
std::uint64_t apply_delta(Device, const Delta&) {
  fail_absent();
}
void quantize(Device, std::span<const fp8::Rectangle>, fp8::ScaleRule, fp8::Pass,
              std::span<fp8::Magnitude>) {
  fail_absent();
}
void copy_bytes(Device, void*, const void*, std::int64_t) {
  fail_absent();
}

}  // namespace gpu
}  // namespace shardwire
