#include "shardwire/tensor.hpp"

#include <algorithm>

#include "gpu/memory.hpp"

namespace shardwire {

TensorView allocate_tensor(const Shape& shape, DType dtype, Device device) {
  if (!device.is_gpu()) return allocate_tensor(shape, dtype);
  TensorView tensor{.dtype = dtype, .shape = shape};
  // Even an empty tensor gets an address, which is what tells its device.
  tensor.owner = gpu::allocate(device, std::max<std::int64_t>(tensor.num_bytes(), 1));
  tensor.data = tensor.owner.get();
  return tensor;
}

}  // namespace shardwire
