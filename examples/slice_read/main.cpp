// Two volumes hold the rows of a matrix, and a client reads two of its columns.
#include <cstdint>
#include <iostream>
#include <numeric>
#include <shardwire/shardwire.hpp>
#include <vector>

namespace sw = shardwire;

int main() try {
  const sw::Registry registry;
  const sw::Shape global_shape = {4, 6};

  std::vector<sw::Volume> volumes;
  for (std::int64_t rank = 0; rank < 2; ++rank) {
    std::vector<std::int32_t> rows(12);
    std::iota(rows.begin(), rows.end(), 12 * rank);
    const sw::MeshSlice mine{{2}, {sw::Placement::parse("S(0)")}, {rank}};
    volumes.emplace_back(registry.address())
        .put({"w", {rows.data(), sw::DType::Int32, {2, 6}}, mine, global_shape});
  }

  std::vector<std::int32_t> columns(8);
  const sw::Slice box{.offsets = {0, 2}, .shape = {4, 2}};
  sw::Client client(registry.address());
  const sw::Report report =
      client.get(sw::Part{"w", {columns.data(), sw::DType::Int32, {4, 2}}, box});

  std::cout << sw::explain(report);
  return columns == std::vector<std::int32_t>{2, 3, 8, 9, 14, 15, 20, 21} ? 0 : 1;
} catch (const sw::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
