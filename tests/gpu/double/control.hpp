#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/immovable.hpp"

/// Controls a stand-in for the CUDA driver, with 2 of 16 GPUs unless CUDA_VISIBLE_DEVICES is set.
/// Its device pointers fault when the host touches them, and its streams run nothing until somebody
/// waits. A broken rule is printed, and fails the process at exit unless a test has taken it.
///
/// This header needs neither the toolkit nor linking: it finds the double if that is loaded.
namespace shardwire::test::cuda {

/// The product asks for `dmabuf` and `needs_flush` once, on its first use of a GPU. To set them for
/// a whole process, name them in the environment: CUDA_DOUBLE=no_dmabuf,needs_flush.
struct Behaviour {
  bool dmabuf = true;
  bool peermem = true;  ///< Whether a NIC can pin memory by its device pointer.
  bool peer_access = true;
  bool needs_flush = false;  ///< What a NIC writes stays unseen until it is flushed.
  bool nic_reaches = true;   ///< Otherwise a NIC's writes are lost, and its reads get all ones.
  bool capturing = false;    ///< As if another thread were capturing a graph in the global mode.
  std::uint64_t bar_bytes = std::uint64_t{1} << 36U;  ///< What NICs can pin at once, on each GPU.
};

struct Census {
  std::map<std::string, std::uint64_t> calls;  ///< By the name without its version.
  int allocations = 0;                         ///< Blocks and chunks of this process.
  int imports = 0;                             ///< Blocks and chunks of other processes.
  int pinned_ranges = 0;
  int contexts = 0;
  std::uint64_t bar_bytes = 0;
  std::uint64_t unflushed_writes = 0;
  std::uint64_t host_traffic =
      0;  ///< Bytes that kernels and copies have moved to or from the host.
};

/// GPU memory as a NIC holds it. Offsets count from the first byte that was asked for. False means
/// an access error: the bytes are out of range, or were pinned by pointer and have been freed. A
/// dmabuf goes on giving the old pages, whatever has taken their address.
class NicPages : Immovable {
 public:
  virtual ~NicPages() = default;
  [[nodiscard]] virtual int gpu() const = 0;  ///< As the machine numbers them.
  [[nodiscard]] virtual bool read(std::uint64_t offset, void* data, std::size_t size) = 0;
  [[nodiscard]] virtual bool write(std::uint64_t offset, const void* data, std::size_t size) = 0;
};

class Control : Immovable {
 public:
  virtual ~Control() = default;

  /// Also clears the injected failures, and the error that a faulting kernel leaves in its context.
  virtual void behave(const Behaviour& behaviour) = 0;
  virtual Behaviour behaviour() = 0;
  /// Lets `successes` calls such as "cuMemAlloc" pass, and fails the `failures` after them.
  virtual void inject(const std::string& call, int successes, int result, int failures) = 0;
  virtual Census census() = 0;
  virtual std::vector<std::string> take_violations() = 0;

  // For a stand-in NIC. The last two give null and set errno as a registration would: EBADF or
  // EINVAL for a wrong dmabuf or range, EFAULT for memory that cannot be pinned, ENOMEM if BAR1 is
  // full. A block without CU_POINTER_ATTRIBUTE_SYNC_MEMOPS is a violation.
  virtual bool is_device_pointer(const void* data) = 0;
  virtual std::unique_ptr<NicPages> attach_dmabuf(int fd, std::uint64_t offset,
                                                  std::uint64_t size) = 0;
  virtual std::unique_ptr<NicPages> pin_with_peermem(const void* data, std::uint64_t size) = 0;
};

/// Null if no driver is loaded, or a real one.
inline Control* control() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  const auto find = reinterpret_cast<Control* (*)()>(::dlsym(library, "cuda_double_control"));
  return find != nullptr ? find() : nullptr;
}

}  // namespace shardwire::test::cuda
