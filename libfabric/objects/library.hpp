#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace shardwire::libfabric {

/// The entry points of libfabric. All its other calls go through the objects that these make.
struct Library {
  std::string path;
  std::uint32_t version = 0;
  std::uint32_t api_version = 0;  ///< The one that shardwire asks for.
  decltype(&fi_getinfo) getinfo = nullptr;
  decltype(&fi_dupinfo) dupinfo = nullptr;
  decltype(&fi_freeinfo) freeinfo = nullptr;
  decltype(&fi_fabric) fabric = nullptr;
  decltype(&fi_strerror) strerror = nullptr;
};

/// Loads the library once, on first use. Throws Unsupported if it is missing or too old.
const Library& library();

struct FreeInfo {
  void operator()(fi_info* info) const { library().freeinfo(info); }
};
using Info = std::unique_ptr<fi_info, FreeInfo>;

/// A copy of one entry, or for null an empty one.
Info copy_info(const fi_info* info);

struct Close {
  template <class Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};
template <class Object>
using Owned = std::unique_ptr<Object, Close>;

/// `status` is the negative number that a call has returned.
std::string explain(std::int64_t status);

/// Throws "libfabric cannot <action>: <reason>", as a failure of this transport, if `status` is
/// negative.
void check(std::int64_t status, std::string_view action);

/// The object that `open` writes to its argument.
template <class Object, class Open>
Owned<Object> open_object(std::string_view action, const Open& open) {
  Object* object = nullptr;
  check(open(&object), action);
  return Owned<Object>(object);
}

}  // namespace shardwire::libfabric
