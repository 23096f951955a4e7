#pragma once

#include <memory>
#include <stop_token>

#include "core/concurrency/call.hpp"
#include "core/concurrency/task.hpp"
#include "datapath/traffic_meter.hpp"
#include "endpoint/write_server.hpp"

namespace shardwire::endpoint {

class EndpointCore : Immovable {
 public:
  explicit EndpointCore(const EndpointOptions& options)
      : data_path(options.transport), write_server(data_path, options.notification_bytes) {
    data_path.listen(net::HostPort::parse(options.listen),
                     [this](const auto&) { return write_server.session(); });
  }
  ~EndpointCore() { close(); }

  void close() {
    if (calls.in_forked_child()) return;
    calls.close([this] {
      closing.request_stop();
      write_server.close();
      data_path.close();
    });
    close_task_pool(posts);
    close_task_pool(*overdue_posts);
  }

  CallTracker calls{"endpoint"};
  std::stop_source closing;  ///< Regions and batches follow it.
  datapath::DataPath data_path;
  WriteServer write_server;
  CallMeter prepares;
  CallMeter notifies;
  datapath::TrafficMeter reads;
  datapath::TrafficMeter writes;
  ThreadPool posts{"shardwire-post", 64};
  /// Ends the posts whose time runs out in that queue. Their timers may outlive this endpoint.
  std::shared_ptr<ThreadPool> overdue_posts = std::make_shared<ThreadPool>("shardwire-post", 64);
};

}  // namespace shardwire::endpoint
