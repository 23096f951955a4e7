// The double's streams, and the work on them. Nothing runs before somebody waits for it.
#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <thread>

#include "tests/gpu/double/kernel.hpp"
#include "tests/gpu/double/model.hpp"

namespace shardwire::test::cuda {
namespace {

constexpr std::uint32_t kFatbinMagic = 0xba55ed50;
constexpr int kHighestPriority = -5;

std::shared_ptr<Stream> stream_of(CUstream handle) {
  Context& context = current_context();
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return context.legacy;
  if (handle == CU_STREAM_PER_THREAD) {
    thread_local std::array<std::weak_ptr<Stream>, kGpus> own;
    auto& mine = own.at(context.gpu);
    if (mine.expired()) {
      mine = context.streams.emplace_back(std::make_shared<Stream>(Stream{context.gpu}));
    }
    return mine.lock();
  }
  const auto found = model().streams.find(handle);
  require(found != model().streams.end(), "no such stream", CUDA_ERROR_INVALID_HANDLE);
  require(found->second->gpu == context.gpu, "the stream is another context's",
          CUDA_ERROR_INVALID_HANDLE);
  return found->second;
}

Event& event_of(CUevent handle) {
  const auto found = model().events.find(handle);
  require(found != model().events.end(), "no such event", CUDA_ERROR_INVALID_HANDLE);
  return *found->second;
}

Mark enqueue(CUstream handle, std::function<void()> run) {
  const Context& context = current_context();
  const auto stream = stream_of(handle);
  Work work{.run = std::move(run)};
  for (const auto& other : context.streams) {
    const bool take_turns = stream->blocking && other->blocking && other != stream &&
                            (stream == context.legacy || other == context.legacy);
    if (take_turns && other->finished < other->queued) work.after.push_back({other, other->queued});
  }
  stream->work.push_back(std::move(work));
  return {stream, ++stream->queued};
}

void finish(const Mark& mark, Lock& lock) {
  Stream& stream = *mark.stream;
  while (stream.finished < mark.count) {
    if (stream.running) {
      model().progressed.wait(lock);
      continue;
    }
    stream.running = true;
    const Work work = std::move(stream.work.front());
    stream.work.pop_front();
    for (const Mark& earlier : work.after) finish(earlier, lock);
    lock.unlock();
    std::string fault;
    try {
      work.run();
    } catch (const KernelFault& error) {
      fault = error.what();
    }
    lock.lock();
    if (!fault.empty()) {
      violate("on the GPU: " + fault);
      model().contexts.at(stream.gpu).fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    stream.running = false;
    ++stream.finished;
    model().progressed.notify_all();
  }
}

void report_fault(int gpu) {
  const CUresult fault = model().contexts.at(gpu).fault;
  refuse_unless(fault == CUDA_SUCCESS, fault);
}

/// The memory that one piece of work has reached so far.
class Reach : Immovable {
 public:
  explicit Reach(int gpu) : gpu_(gpu) {}
  ~Reach() {
    const Lock lock(model().mutex);
    model().host_traffic += host_traffic_;
  }

  Window for_kernel(CUdeviceptr address, bool write) {
    const Lock lock(model().mutex);
    const auto mapping = mapping_at(address);
    return mapping && kernel_may_touch(*mapping, gpu_, write) ? hold(mapping) : Window{};
  }

  /// The first of these bytes that lie together. A copy also reaches the host and other GPUs.
  std::span<std::byte> for_copy(CUdeviceptr address, std::size_t size, bool write) {
    const Lock lock(model().mutex);
    if (!in_address_space(address)) return {std::bit_cast<std::byte*>(address), size};
    const auto mapping = mapping_at(address);
    const bool chunk = mapping && mapping->kind == Mapping::Kind::Chunk;
    if (!mapping || (!chunk && address + size > mapping->address + mapping->size) ||
        (chunk && !kernel_may_touch(*mapping, gpu_, write) &&
         !kernel_may_touch(*mapping, mapping->gpu, write))) {
      throw KernelFault("a copy beyond the memory that it may touch");
    }
    const std::uint64_t offset = address - mapping->address;
    return {hold(mapping).bytes + offset, std::min(size, mapping->size - offset)};
  }

  void copy(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
    for (std::size_t done = 0; done < size;) {
      const auto source = for_copy(from + done, size - done, false);
      const auto destination = for_copy(to + done, size - done, true);
      const std::size_t length = std::min(source.size(), destination.size());
      std::memmove(destination.data(), source.data(), length);
      done += length;
    }
    const Lock lock(model().mutex);
    if (!in_address_space(to) || !in_address_space(from)) host_traffic_ += size;
  }

 private:
  Window hold(const std::shared_ptr<Mapping>& mapping) {
    held_.insert(mapping);
    const bool on_host = mapping->kind == Mapping::Kind::Pinned;
    return {mapping->address, mapping->size, mapping->bytes, on_host ? &host_traffic_ : nullptr};
  }

  int gpu_;
  std::uint64_t host_traffic_ = 0;
  std::set<std::shared_ptr<Mapping>> held_;
};

void enqueue_on_gpu(CUstream stream, std::function<void(Reach&)> run) {
  enqueue(stream, [gpu = current_context().gpu, run = std::move(run)] {
    Reach reach(gpu);
    run(reach);
  });
}

CUdeviceptr end_of_rows(CUmemorytype type, const void* host, CUdeviceptr device) {
  require(type != CU_MEMORYTYPE_ARRAY && type != 0, "the double has no arrays");
  return type == CU_MEMORYTYPE_HOST ? std::bit_cast<CUdeviceptr>(host) : device;
}

template <class Job>
std::span<const Job> jobs_at(CUdeviceptr table, std::uint32_t count, const FindWindow& find) {
  const Window window = find(table, false);
  if (count == 0 || table % alignof(Job) != 0 ||
      table + (count * sizeof(Job)) > window.address + window.size) {
    throw KernelFault("the table of jobs is out of reach");
  }
  return {reinterpret_cast<const Job*>(window.bytes + (table - window.address)), count};
}

}  // namespace

void finish_all(Context& context, Lock& lock) {
  std::vector<Mark> marks;
  marks.reserve(context.streams.size());
  for (const auto& stream : context.streams) marks.push_back({stream, stream->queued});
  for (const Mark& mark : marks) finish(mark, lock);
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    *lowest = 0;
    *highest = kHighestPriority;
  });
}

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int /*priority*/) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    require(flags <= CU_STREAM_NON_BLOCKING, "unknown flags");
    Context& context = current_context();
    const auto stream = std::make_shared<Stream>(Stream{context.gpu, flags == CU_STREAM_DEFAULT});
    *handle = reinterpret_cast<CUstream>(stream.get());
    model().streams[*handle] = context.streams.emplace_back(stream);
  });
}

/// Its work stays with the context.
CUresult cuStreamDestroy(CUstream handle) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    require(model().streams.erase(handle) == 1, "no such stream", CUDA_ERROR_INVALID_HANDLE);
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    const auto found = model().streams.find(handle);
    const auto stream = found != model().streams.end() ? found->second : stream_of(handle);
    *context = reinterpret_cast<CUcontext>(&model().contexts.at(stream->gpu));
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return enter(__func__, Needs::Context, [&](Lock& lock) {
    finish(enqueue(handle, [] {}), lock);
    report_fault(current_context().gpu);
  });
}

CUresult cuCtxSynchronize() {
  return enter(__func__, Needs::Context, [&](Lock& lock) {
    finish_all(current_context(), lock);
    report_fault(current_context().gpu);
  });
}

CUresult cuEventCreate(CUevent* handle, unsigned /*flags*/) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    auto event = std::make_unique<Event>(Event{current_context().gpu});
    *handle = reinterpret_cast<CUevent>(event.get());
    model().events[*handle] = std::move(event);
  });
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    Event& event = event_of(handle);
    require(event.gpu == stream_of(stream)->gpu, "the event is another context's",
            CUDA_ERROR_INVALID_HANDLE);
    event = {event.gpu, enqueue(stream, [] {})};
  });
}

/// Asking sets the work going, on a thread of its own, since it may take any time.
CUresult cuEventQuery(CUevent handle) {
  return enter(__func__, Needs::Driver, [&](Lock& lock) {
    Event& event = event_of(handle);
    const Mark mark = event.mark;
    if (mark.stream && mark.stream->finished + 1 == mark.count && !mark.stream->running &&
        mark.stream->work.front().after.empty()) {
      finish(mark, lock);
    }
    report_fault(event.gpu);
    if (!mark.stream || mark.stream->finished >= mark.count) return;
    if (!std::exchange(event.hurried, true)) {
      std::thread([mark] {
        Lock own(model().mutex);
        finish(mark, own);
      }).detach();
    }
    throw Refusal{CUDA_ERROR_NOT_READY};
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    require(model().events.erase(handle) == 1, "no such event", CUDA_ERROR_INVALID_HANDLE);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return enter(__func__, Needs::Context, [&](Lock&) { enqueue(stream, [=] { function(data); }); });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, std::size_t size,
                         CUstream stream) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    require(mapping_at(address) != nullptr, "not device memory");
    enqueue_on_gpu(stream, [=](Reach& reach) {
      for (std::size_t done = 0; done < size;) {
        const auto part = reach.for_copy(address + done, size - done, true);
        std::memset(part.data(), value, part.size());
        done += part.size();
      }
    });
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    enqueue_on_gpu(stream, [=](Reach& reach) { reach.copy(to, from, size); });
  });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* wanted, CUstream stream) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    const CUDA_MEMCPY2D rows = *wanted;
    require(rows.srcPitch >= rows.WidthInBytes + rows.srcXInBytes &&
                rows.dstPitch >= rows.WidthInBytes + rows.dstXInBytes &&
                std::max(rows.srcPitch, rows.dstPitch) <= INT32_MAX,
            "a pitch is too small or too large");
    const CUdeviceptr from = end_of_rows(rows.srcMemoryType, rows.srcHost, rows.srcDevice);
    const CUdeviceptr to = end_of_rows(rows.dstMemoryType, rows.dstHost, rows.dstDevice);
    enqueue_on_gpu(stream, [=](Reach& reach) {
      for (std::size_t row = 0; row < rows.Height; ++row) {
        reach.copy(to + ((rows.dstY + row) * rows.dstPitch) + rows.dstXInBytes,
                   from + ((rows.srcY + row) * rows.srcPitch) + rows.srcXInBytes,
                   rows.WidthInBytes);
      }
    });
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    require(std::bit_cast<std::uintptr_t>(image) % 8 == 0 &&
                std::memcmp(image, &kFatbinMagic, sizeof kFatbinMagic) == 0,
            "not an aligned fatbin", CUDA_ERROR_INVALID_IMAGE);
    *module = reinterpret_cast<CUmodule>(&current_context().module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    require(module == reinterpret_cast<CUmodule>(&current_context().module),
            "the module is another context's", CUDA_ERROR_INVALID_HANDLE);
    const auto* found = std::ranges::find(gpu::kKernelNames, std::string_view(name));
    refuse_unless(found != gpu::kKernelNames.end(), CUDA_ERROR_NOT_FOUND);
    *function = reinterpret_cast<CUfunction>(
        &current_context().functions.at(found - gpu::kKernelNames.begin()));
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z,
                        unsigned /*shared_bytes*/, CUstream stream, void** parameters,
                        void** extra) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    const auto& functions = current_context().functions;
    const auto number =
        std::bit_cast<std::uintptr_t>(function) - std::bit_cast<std::uintptr_t>(functions.data());
    require(number < functions.size(), "the function is another context's",
            CUDA_ERROR_INVALID_HANDLE);
    require(blocks > 0 && blocks <= INT32_MAX && threads > 0 && threads <= gpu::kBlockThreads &&
                grid_y * grid_z * block_y * block_z == 1 && extra == nullptr,
            "a launch that the kernel was not built for");
    CUdeviceptr table = 0;
    std::memcpy(&table, parameters[0], sizeof table);
    const std::uint32_t count = *static_cast<const std::uint32_t*>(parameters[1]);
    enqueue_on_gpu(stream, [=](Reach& reach) {
      const FindWindow find = [&](std::uint64_t address, bool write) {
        return reach.for_kernel(address, write);
      };
      switch (static_cast<gpu::Kernel>(number)) {
        case gpu::Kernel::Move:
          run_kernel(jobs_at<gpu::Move>(table, count, find), blocks, threads, find);
          break;
        case gpu::Kernel::Quantize:
          run_kernel(jobs_at<gpu::QuantizeJob>(table, count, find), blocks, threads, find);
          break;
        case gpu::Kernel::Digest:
          run_digest_kernel(jobs_at<gpu::Move>(table, count, find), blocks, threads, find);
          break;
        case gpu::Kernel::Hash:
          run_kernel(jobs_at<gpu::HashJob>(table, count, find), blocks, threads, find);
          break;
        case gpu::Kernel::Delta:
          run_kernel(jobs_at<gpu::DeltaJob>(table, count, find), blocks, threads, find);
          break;
      }
    });
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace shardwire::test::cuda
