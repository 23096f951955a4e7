#include "capi/slices.hpp"

#include "core/limits.hpp"

namespace shardwire::capi {
namespace {

/// Otherwise a forgotten `kind` would quietly mean the whole key.
void refuse_other_kinds(const shardwire_slice& given) {
  const auto refuse = [&](bool is_set, int kind, std::string_view name) {
    if (is_set && given.kind != kind) {
      invalid("a slice sets fields of SHARDWIRE_SLICE_{}, but its `kind` is {}", name, given.kind);
    }
  };
  refuse(given.offsets != nullptr || given.shape != nullptr, SHARDWIRE_SLICE_BOX, "BOX");
  refuse(given.mesh_dims != 0 || given.mesh != nullptr || given.placements != nullptr ||
             given.coordinate != nullptr,
         SHARDWIRE_SLICE_MESH, "MESH");
  refuse(given.start != 0 || given.stop != 0, SHARDWIRE_SLICE_FLAT, "FLAT");
}

MeshSlice to_mesh_slice(const shardwire_slice& given) {
  MeshSlice slice{.mesh = to_shape(given.mesh, given.mesh_dims, "mesh"),
                  .coordinate = to_shape(given.coordinate, given.mesh_dims, "coordinate")};
  for (const char* text : array_of(given.placements, given.mesh_dims, "placements")) {
    slice.placements.push_back(Placement::parse(required_text(text, "placements[i]")));
  }
  return slice;
}

}  // namespace

Shape to_shape(const std::int64_t* numbers, std::size_t dims, std::string_view name) {
  if (dims > kMaxRank) invalid("`{}` may have {} dims, not {}", name, kMaxRank, dims);
  const auto all = array_of(numbers, dims, name);
  return {all.begin(), all.end()};
}

AnySlice to_slice(const shardwire_slice& given) {
  refuse_other_kinds(given);
  switch (given.kind) {
    case SHARDWIRE_SLICE_WHOLE:
      return Whole{};
    case SHARDWIRE_SLICE_BOX: {
      Shape offsets = to_shape(given.offsets, given.dims, "offsets");
      return Slice{std::move(offsets), to_shape(given.shape, given.dims, "shape")};
    }
    case SHARDWIRE_SLICE_MESH:
      return to_mesh_slice(given);
    case SHARDWIRE_SLICE_FLAT:
      return FlatSlice{given.start, given.stop};
    default:
      fail(ErrorCode::Unsupported, "a slice's `kind` is {}, which this release does not know",
           given.kind);
  }
}

shardwire_slice box_to_c(const Slice& box, Arena&) {
  return {.kind = SHARDWIRE_SLICE_BOX,
          .dims = box.shape.size(),
          .offsets = box.offsets.data(),
          .shape = box.shape.data()};
}

shardwire_slice slice_to_c(const AnySlice& slice, std::size_t dims, Arena& arena) {
  if (const auto* box = std::get_if<Slice>(&slice)) return box_to_c(*box, arena);
  if (const auto* flat = std::get_if<FlatSlice>(&slice)) {
    return {.kind = SHARDWIRE_SLICE_FLAT, .dims = dims, .start = flat->start, .stop = flat->stop};
  }
  const auto* mesh = std::get_if<MeshSlice>(&slice);
  if (mesh == nullptr) return {.kind = SHARDWIRE_SLICE_WHOLE, .dims = dims};
  std::vector<std::string> placements;
  placements.reserve(mesh->placements.size());
  for (const Placement& each : mesh->placements) placements.push_back(to_string(each));
  return {.kind = SHARDWIRE_SLICE_MESH,
          .dims = dims,
          .mesh_dims = mesh->mesh.size(),
          .mesh = mesh->mesh.data(),
          .placements = arena.texts(arena.keep(std::move(placements))),
          .coordinate = mesh->coordinate.data()};
}

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_local_shape(const shardwire_slice* slice, const int64_t* global_shape,
                                       int64_t* shape, size_t* dims) {
  return guarded([&] {
    size_t& count = required(dims, "dims");
    const shardwire_slice given = read_struct(&required(slice, "slice"));
    const Shape local =
        local_shape(to_slice(given), to_shape(global_shape, given.dims, "global_shape"));
    if (!local.empty()) std::ranges::copy(local, &required(shape, "shape"));
    count = local.size();
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
