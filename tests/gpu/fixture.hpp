#pragma once

#include <algorithm>
#include <mutex>

#include <fmt/core.h>

#include "gpu/devices.hpp"
#include "tests/engine/cluster.hpp"
#include "tests/gpu/double/control.hpp"
#include "tests/support/cuda_calls.hpp"

namespace shardwire::test {

inline constexpr Device kGpu = Device::cuda();

/// An application's stream. Needs a current context.
class SideStream : Immovable {
 public:
  SideStream() { CUDA_CALL(cuStreamCreateWithPriority, &handle, CU_STREAM_NON_BLOCKING, 0); }
  ~SideStream() { gpu::driver().synchronize_stream(handle); }

  CUstream handle = nullptr;
};

/// Runs on the double or on a real driver, and ends by checking for broken rules.
class OnGpu : public Cluster {
 public:
  OnGpu() {
    load_driver();
    set_log_handler([this](LogLevel, std::string_view message) {
      const std::lock_guard lock(mutex_);
      log_.emplace_back(message);
    });
  }
  void TearDown() override {
    client.close();
    volume.close();
    set_log_handler({});
    if (cuda::Control* control = cuda::control()) {
      control->behave({});
      EXPECT_EQ(control->take_violations(), std::vector<std::string>{});
    }
  }

  std::int64_t times_logged(std::string_view words) {
    const std::lock_guard lock(mutex_);
    return std::ranges::count_if(log_, [&](auto& line) { return line.find(words) != line.npos; });
  }

  Client client_over(const std::string& transport, bool require_gpu_direct = false) const {
    return Client(registry.address(),
                  {{.transports = {transport}, .require_gpu_direct = require_gpu_direct}});
  }

  /// Another process, which keeps its tensors on a GPU.
  std::unique_ptr<PeerProcess> start_peer(Storage storage = Storage::Gpu) const {
    auto peer = std::make_unique<PeerProcess>(registry.address(), "local");
    peer->keep_tensors_in(storage);
    return peer;
  }

  static Part gpu_source(const std::string& key, const Shape& shape, std::uint64_t seed = 1) {
    return source_part(key, shape, {}, seed, Storage::Gpu);
  }
  static Part gpu_destination(const std::string& key, const Shape& shape) {
    return poisoned_part(key, shape, {}, Storage::Gpu);
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> log_;
};

}  // namespace shardwire::test
