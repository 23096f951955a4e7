// An endpoint's queue, for C.

#include "capi/handles.hpp"
#include "capi/options.hpp"

struct shardwire_queue {
  shardwire::Queue object;
  /// Room for a full queue's, so that a poll allocates nothing. C's messages point into it.
  std::vector<shardwire::Completion> completions;
};

namespace shardwire::capi {
namespace {

template <class Held>
auto objects_of(Held* const* handles, std::size_t count, std::string_view name) {
  std::vector<decltype(Held::object)> objects;
  for (const Held* handle : array_of(handles, count, name)) {
    objects.push_back(required(handle, name).object);
  }
  return objects;
}

/// Points into `given`.
Blocks to_blocks(const shardwire_blocks& given) {
  if (given.count == 0) return {};
  const auto each_or_all = [&](const std::int64_t* each, const std::int64_t& all) {
    return each != nullptr ? std::span(each, given.count) : std::span(&all, 1);
  };
  return {array_of(given.local_offsets, given.count, "local_offsets"),
          array_of(given.remote_offsets, given.count, "remote_offsets"),
          each_or_all(given.lengths, given.length),
          each_or_all(given.local_regions, given.local_region),
          each_or_all(given.remote_regions, given.remote_region)};
}

shardwire_status post_blocks(shardwire_queue* queue, decltype(&Queue::read) direction,
                             const shardwire_blocks* blocks, const shardwire_call_options* options,
                             std::uint64_t* post) {
  return guarded([&] {
    Queue& self = required(queue, "queue").object;
    const shardwire_blocks list = read_struct(blocks);
    const shardwire_call_options given = read_struct(options);
    if (given.timeout != 0) invalid("a post has its queue's `timeout`, and none of its own");
    const std::uint64_t number =
        (self.*direction)(to_blocks(list), notification_of(given), streams_of(given));
    if (post != nullptr) *post = number;
  });
}

shardwire_completion completion_to_c(const Completion& completion) {
  const auto& [post, error] = completion;
  if (!error) return {post, "", SHARDWIRE_OK, false};
  return {post, error->what(), static_cast<shardwire_status>(error->code()), error->partial()};
}

}  // namespace

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_prepare_queue(shardwire_endpoint* endpoint,
                                         shardwire_region* const* local, size_t local_count,
                                         shardwire_remote_region* const* remote,
                                         size_t remote_count,
                                         const shardwire_queue_options* options,
                                         shardwire_queue** queue) {
  return guarded([&] {
    auto& result = required(queue, "queue");
    Endpoint& self = required(endpoint, "endpoint").object;
    const shardwire_queue_options given = read_struct(options);
    QueueOptions chosen;
    if (given.depth != 0) chosen.depth = given.depth;
    if (given.timeout != 0) chosen.timeout = Seconds(given.timeout);
    Queue prepared = self.prepare_queue(objects_of(local, local_count, "local"),
                                        objects_of(remote, remote_count, "remote"), chosen);
    std::vector<Completion> room(chosen.depth);
    result = new shardwire_queue{std::move(prepared), std::move(room)};
  });
}

shardwire_status shardwire_queue_read(shardwire_queue* queue, const shardwire_blocks* blocks,
                                      const shardwire_call_options* options, uint64_t* post) {
  return post_blocks(queue, &Queue::read, blocks, options, post);
}

shardwire_status shardwire_queue_write(shardwire_queue* queue, const shardwire_blocks* blocks,
                                       const shardwire_call_options* options, uint64_t* post) {
  return post_blocks(queue, &Queue::write, blocks, options, post);
}

shardwire_status shardwire_queue_poll(shardwire_queue* queue, double timeout,
                                      shardwire_completion* completions, size_t capacity,
                                      size_t* count) {
  return guarded([&] {
    size_t& result = required(count, "count");
    shardwire_queue& self = required(queue, "queue");
    if (capacity != 0) required(completions, "completions");
    const std::span room(self.completions.data(), std::min(capacity, self.completions.size()));
    result = self.object.poll(room, Seconds(timeout));
    std::ranges::transform(room.first(result), completions, completion_to_c);
  });
}

shardwire_status shardwire_queue_wait(shardwire_queue* queue) {
  return guarded([&] { required(queue, "queue").object.wait(); });
}

shardwire_status shardwire_queue_fd(shardwire_queue* queue, int* fd) {
  return guarded([&] { required(fd, "fd") = required(queue, "queue").object.fd(); });
}

shardwire_status shardwire_queue_transport(const shardwire_queue* queue, shardwire_bytes** name) {
  return guarded([&] {
    auto& result = required(name, "name");
    result = new shardwire_bytes{required(queue, "queue").object.transport()};
  });
}

void shardwire_queue_cancel(shardwire_queue* queue) {
  if (queue != nullptr) guarded([&] { queue->object.cancel(); });
}

void shardwire_queue_close(shardwire_queue* queue) {
  close_object(queue);
}

void shardwire_queue_destroy(shardwire_queue* queue) {
  destroy(queue);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
