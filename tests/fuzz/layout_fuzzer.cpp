// What people type: layouts, placements, slices, shapes, dtypes, addresses and RDMA devices.

#include <algorithm>

#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "layout/mesh.hpp"
#include "layout/planning/coverage.hpp"
#include "registry/etcd_settings.hpp"
#include "tests/fuzz/fuzzing.hpp"
#include "tools/cli/argument_values.hpp"
#include "tools/cli/slice_expression.hpp"
#include "verbs/devices/port_request.hpp"

namespace shardwire::fuzz {
namespace {

/// A split factor makes up to that many boxes. Beyond these bounds an input would only be slow.
constexpr std::int64_t kMostBoxes = 256;
constexpr std::int64_t kMostRanks = 16;

std::optional<Shape> take_shape(std::string_view& text) {
  auto shape = accepted([&] { return tools::parse_shape(take_line(text)); });
  if (shape) require(tools::parse_shape(format_shape(*shape)) == *shape, "a shape round-trips");
  return shape;
}

bool has_few_boxes(const layout::MeshLayout& mesh) {
  std::int64_t boxes = 1;
  return std::ranges::all_of(mesh.placements, [&](const Placement& placement) {
    return placement.split_factor <= kMostBoxes && (boxes *= placement.split_factor) <= kMostBoxes;
  });
}

void check_ranks_share_out(const layout::MeshLayout& mesh, const Shape& shape) {
  std::vector<layout::Selection> shards;
  for (std::int64_t rank = 0; rank < mesh.world_size(); ++rank) {
    layout::Selection shard = layout::select(mesh.slice(rank, shape.size()), shape);
    if (std::ranges::find(shards, shard) == shards.end()) shards.push_back(std::move(shard));
  }
  std::int64_t elements = 0;
  std::vector<const layout::Selection*> held;
  for (const layout::Selection& shard : shards) {
    elements += count_elements(layout::local_shape(shard));
    held.push_back(&shard);
  }
  require(elements == count_elements(shape) && layout::find_gaps(shape, held).empty(),
          "apart from replicas, the ranks hold each element once");
}

/// A line with a shape, and then a layout.
void try_layout(std::string_view text) {
  const auto shape = take_shape(text);
  const auto mesh = accepted([&] { return layout::MeshLayout::parse(text); });
  if (!mesh) return;
  const auto again = layout::MeshLayout::parse(to_string(*mesh));
  require(again.mesh == mesh->mesh && again.placements == mesh->placements, "it round-trips");
  if (!shape || !has_few_boxes(*mesh)) return;
  layout::select(mesh->slice(mesh->world_size() - 1, shape->size()), *shape);
  if (mesh->world_size() <= kMostRanks) check_ranks_share_out(*mesh, *shape);
}

/// A line with a shape, and then what --slice takes.
void try_slice(std::string_view text) {
  const auto shape = take_shape(text);
  const auto slice = accepted([&] { return tools::SliceExpression::parse(text); });
  if (!shape || !slice) return;
  const auto resolved = accepted([&] { return slice->resolve(*shape); });
  if (!resolved) return;
  require(
      count_elements(local_shape(resolved->box, *shape)) == count_elements(resolved->result_shape),
      "the result has the box's elements");
}

void try_dtype(std::string_view text) {
  const auto dtype = accepted([&] { return parse_dtype(text); });
  if (dtype) require(parse_dtype(to_string(*dtype)) == *dtype, "a dtype round-trips");
}

void check_host_port(const net::HostPort& address) {
  const auto again = net::HostPort::parse(address.text());
  require(again.host == address.host && again.port == address.port, "an address round-trips");
  require(address.host.find('\0') == std::string::npos, "the resolver gets the whole host name");
}

void try_address(std::string_view text) {
  if (const auto address = accepted([&] { return net::HostPort::parse(text); })) {
    check_host_port(*address);
  }
  if (!registry::etcd::is_address(text)) return;
  const auto etcd = accepted([&] { return registry::etcd::parse_address(text); });
  if (!etcd) return;
  require(!etcd->endpoints.empty(), "etcd has an endpoint");
  require(etcd->prefix.starts_with('/') && etcd->prefix.ends_with('/'), "a prefix is a folder");
  std::ranges::for_each(etcd->endpoints, check_host_port);
}

void try_devices(std::string_view text) {
  const auto entries = accepted([&] { return tools::parse_devices(text); });
  if (!entries) return;
  for (const std::string& entry : *entries) {
    const verbs::PortRequest request = verbs::parse_port_request(entry);
    require(!request.device.empty() && request.port != 0 && request.queue_pairs > 0,
            "a device's settings are in range");
  }
}

void try_number(std::string_view text) {
  require(accepted([&] { return tools::parse_seconds(text); }).value_or(Seconds(1)) > Seconds(0) &&
              accepted([&] { return tools::parse_count(text); }).value_or(1) > 0 &&
              accepted([&] { return tools::parse_index(text); }).value_or(0) >= 0,
          "a number is in range");
}

}  // namespace
}  // namespace shardwire::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace fuzz = shardwire::fuzz;
  static const fuzz::Cases cases = {{"layout", fuzz::try_layout},   {"slice", fuzz::try_slice},
                                    {"dtype", fuzz::try_dtype},     {"address", fuzz::try_address},
                                    {"devices", fuzz::try_devices}, {"number", fuzz::try_number}};
  return fuzz::run_case(cases, fuzz::as_text(data, size));
}
