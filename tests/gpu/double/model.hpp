#pragma once

#include <cuda.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>

#include "core/file_descriptor.hpp"
#include "gpu/kernels/copy.hpp"
#include "tests/gpu/double/control.hpp"

namespace shardwire::test::cuda {

using Lock = std::unique_lock<std::mutex>;

inline constexpr int kGpus = 16;
inline constexpr std::uint64_t kHostPage = 4096;
inline constexpr std::uint64_t kBarPage = 64 << 10;
inline constexpr std::uint64_t kGranule = 2 << 20;
inline constexpr std::uint64_t kAddressSpace = std::uint64_t{1} << 36U;

constexpr std::uint64_t aligned_up(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// Physical memory: a memfd, whose first page describes it to other processes.
struct Pages : Immovable {
  struct Label {
    std::uint64_t serial = 0;  ///< Unique among processes. 0 once the block has been freed.
    std::uint64_t size = 0;
    int gpu = 0;  ///< As the machine numbers them.
    bool for_nic = false;
    bool shareable = false;
  };

  explicit Pages(const Label& wanted);
  /// Another process's. Refuses any other kind of file.
  explicit Pages(FileDescriptor opened);
  ~Pages();

  [[nodiscard]] std::byte* bytes() const { return reinterpret_cast<std::byte*>(label) + kHostPage; }

  FileDescriptor file;
  Label* label = nullptr;
  bool foreign = false;
};

/// What a range of addresses stands for. Running work holds a reference to it.
struct Mapping {
  enum class Kind : std::uint8_t { Block, Pooled, Managed, Chunk, Opened, Pinned };

  Kind kind = Kind::Block;
  CUdeviceptr address = 0;
  std::uint64_t size = 0;
  std::byte* bytes = nullptr;
  std::shared_ptr<Pages> pages;
  int gpu = 0;  ///< Of the context that made it, or for a chunk of its pages.
  std::array<CUmemAccess_flags, kGpus> access{};
  std::uint64_t buffer_id = 0;
  CUmemGenericAllocationHandle handle = 0;
  int opens = 1;
  bool sync_memops = false;
};

struct Stream;
/// The first `count` pieces of work of a stream.
struct Mark {
  std::shared_ptr<Stream> stream;
  std::uint64_t count = 0;
};

struct Work {
  std::vector<Mark> after;
  std::function<void()> run;  ///< Called without the lock.
};

struct Stream {
  int gpu = 0;
  bool blocking = true;  ///< It takes turns with the legacy default stream.
  std::deque<Work> work;
  std::uint64_t queued = 0;
  std::uint64_t finished = 0;
  bool running = false;
};

struct Event {
  int gpu = 0;
  Mark mark;
  bool hurried = false;
};

/// A GPU's primary context. The double has no others.
struct Context {
  int gpu = 0;
  bool retained = false;
  CUresult fault = CUDA_SUCCESS;
  std::array<bool, kGpus> peers{};
  std::shared_ptr<Stream> legacy;
  std::vector<std::shared_ptr<Stream>> streams;
  char module = 0;  ///< The addresses of these are their handles.
  std::array<char, gpu::kKernelNames.size()> functions{};
};

struct Injection {
  int successes = 0;
  int failures = 0;
  CUresult result = CUDA_SUCCESS;
};

struct NicWrite {
  std::shared_ptr<Pages> pages;
  std::byte* destination = nullptr;
  std::vector<std::byte> bytes;
};

struct ChunkHandle {
  std::shared_ptr<Pages> pages;
  int references = 1;
};

struct Model {
  std::mutex mutex;
  std::condition_variable progressed;
  bool initialised = false;
  Behaviour behaviour;
  std::vector<int> visible;  ///< The GPU of each ordinal.
  std::array<Context, kGpus> contexts;
  std::map<std::string, Injection> injections;
  std::map<std::string, std::uint64_t> calls;
  std::vector<std::string> violations;

  CUdeviceptr first_address = 0;
  std::map<CUdeviceptr, std::uint64_t> reserved;
  std::map<CUdeviceptr, std::shared_ptr<Mapping>> mappings;
  std::map<std::byte*, CUdeviceptr> pinned;
  std::map<CUmemGenericAllocationHandle, ChunkHandle> handles;
  std::uint64_t last_id = 0;
  /// cuda.h does not say that a buffer id changes while its addresses stay reserved.
  std::map<CUdeviceptr, std::uint64_t> chunk_buffer_ids;
  std::uint64_t host_traffic = 0;

  std::map<CUstream, std::shared_ptr<Stream>> streams;
  std::map<CUevent, std::unique_ptr<Event>> events;

  std::array<std::uint64_t, kGpus> bar_bytes{};
  std::array<std::vector<NicWrite>, kGpus> unflushed;
};

/// Never destroyed. All below need its lock, but for `enter`.
Model& model();

/// Ends a call with an error. One with a `rule` is the caller's fault, and so a violation.
struct Refusal {
  CUresult result = CUDA_ERROR_INVALID_VALUE;
  const char* rule = nullptr;
};
void require(bool kept, const char* rule, CUresult result = CUDA_ERROR_INVALID_VALUE);
void refuse_unless(bool possible, CUresult result);
void violate(const std::string& what);

enum class Needs : std::uint8_t { Nothing, Driver, Context };
/// Runs the body of the entry point `name` under the lock.
CUresult enter(std::string_view name, Needs needs, const std::function<void(Lock&)>& body);

Context& current_context();
int gpu_of(CUdevice ordinal);
/// -1 if this process does not see the GPU.
int ordinal_of(int gpu);

CUdeviceptr reserve_addresses(std::uint64_t size, std::uint64_t alignment);
bool in_address_space(CUdeviceptr address);
/// Null if nothing is mapped there.
std::shared_ptr<Mapping> mapping_at(CUdeviceptr address);
/// The one of that kind that starts there.
Mapping& mapping_from(CUdeviceptr address, Mapping::Kind kind);
Mapping& add_mapping(Mapping mapping);
void remove_mapping(CUdeviceptr address);
/// Maps the pages of a block at a fresh address. A small one does not start on a page.
Mapping& map_block(Mapping::Kind kind, std::shared_ptr<Pages> pages);
void unmap_block(CUdeviceptr address);
bool kernel_may_touch(const Mapping& mapping, int gpu, bool write);

void finish_all(Context& context, Lock& lock);

std::unique_ptr<NicPages> attach_dmabuf(int fd, std::uint64_t offset, std::uint64_t size);
std::unique_ptr<NicPages> pin_with_peermem(CUdeviceptr address, std::uint64_t size);

}  // namespace shardwire::test::cuda
