#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_ext.h>

#include <array>
#include <cstddef>
#include <cstdint>

// What libfabric has added to its ABI since 1.15, so that a build with those headers can use it.
namespace shardwire::libfabric {

inline constexpr int kOptionCudaPermitted = FI_OPT_XPU_TRIGGER + 1;
inline constexpr int kOptionEmulatedRead = FI_OPT_EFA_RNR_RETRY + 1;

inline constexpr std::uint32_t kDmabufVersion = FI_VERSION(1, 20);
inline constexpr std::uint64_t kRegisterDmabuf = 1ULL << 40U;

struct DmabufRange {
  int fd;
  std::uint64_t offset;
  std::size_t length;
  void* base;  ///< The address of offset 0.
};

/// The library reads the fields that its own release has.
struct PaddedAttributes {
  fi_mr_attr attributes{};
  std::array<std::uint64_t, 8> later_fields{};
};

#ifdef FI_MR_DMABUF
static_assert(kOptionCudaPermitted == FI_OPT_CUDA_API_PERMITTED);
static_assert(kOptionEmulatedRead == FI_OPT_EFA_EMULATED_READ);
static_assert(kRegisterDmabuf == FI_MR_DMABUF);
static_assert(sizeof(DmabufRange) == sizeof(fi_mr_dmabuf) &&
              offsetof(DmabufRange, base) == offsetof(fi_mr_dmabuf, base_addr));
#endif

}  // namespace shardwire::libfabric
