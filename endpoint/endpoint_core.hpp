#pragma once

#include <memory>
#include <stop_token>

#include "core/concurrency/call.hpp"
#include "core/concurrency/task.hpp"
#include "datapath/traffic_meter.hpp"
#include "endpoint/queue_server.hpp"

namespace shardwire::endpoint {

class EndpointCore : Immovable {
 public:
  explicit EndpointCore(const EndpointOptions& options)
      : spin(checked_duration(options.spin, "spin")),
        data_path(options.transport),
        write_server(data_path, options.notification_bytes, spin),
        queue_server(data_path, write_server, spin) {
    data_path.listen(net::HostPort::parse(options.listen),
                     [this](const auto& peer) { return queue_server.session(peer); });
    write_server.receive_messages();
  }
  ~EndpointCore() { close(); }

  void close() {
    if (calls.in_forked_child()) return;
    calls.close([this] {
      closing.request_stop();
      queue_server.close();
      write_server.close();
      data_path.close();
    });
    close_task_pool(posts);
    close_task_pool(*overdue_posts);
  }

  CallTracker calls{"endpoint"};
  std::stop_source closing;  ///< Regions and batches follow it.
  Clock::duration spin;
  datapath::DataPath data_path;
  WriteServer write_server;
  QueueServer queue_server;
  CallMeter prepares;
  CallMeter notifies;
  datapath::TrafficMeter reads;
  datapath::TrafficMeter writes;
  ThreadPool posts{"shardwire-post", 64};
  /// Ends the posts whose time runs out in that queue. Their timers may outlive this endpoint.
  std::shared_ptr<ThreadPool> overdue_posts = std::make_shared<ThreadPool>("shardwire-post", 64);
};

}  // namespace shardwire::endpoint
