#include "engine/quantize/host_pass.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "core/limits.hpp"
#include "engine/quantize/host_kernels.hpp"
#include "layout/changes.hpp"

namespace shardwire::engine {
namespace {

/// Pieces that lie side by side are measured together, and then encoded from the cache.
constexpr std::int64_t kPiecesTogether = 16;
/// They are read in strips of so many rows, each a stream that the processor can prefetch.
constexpr std::int64_t kStripRows = 8;
/// Fewer values than this are not worth waking a thread for.
constexpr std::int64_t kValuesPerThread = kMiB;
constexpr std::int64_t kCodesCompared = 1024;

/// One row of a rectangle's pieces.
struct PieceRow {
  const fp8::Rectangle* rectangle;
  std::int64_t down;
};

fp8::Piece rows_of(fp8::Piece piece, std::int64_t first, std::int64_t most) {
  piece.values += first * piece.row_stride;
  piece.codes += first * piece.code_stride;
  piece.rows = std::min(most, piece.rows - first);
  return piece;
}

void store(std::span<const std::byte> bytes, std::int64_t unit, std::uint64_t address,
           const fp8::Comparison& comparison) {
  if (comparison.marks == 0) {
    std::memcpy(std::bit_cast<void*>(address), bytes.data(), bytes.size());
    return;
  }
  layout::copy_and_mark(
      {bytes.data(), static_cast<std::int64_t>(address - comparison.first), std::ssize(bytes)},
      std::bit_cast<const std::byte*>(comparison.before),
      std::bit_cast<std::byte*>(comparison.first),
      {std::bit_cast<std::uint64_t*>(comparison.marks), unit});
}

class HostPass {
 public:
  HostPass(fp8::ScaleRule rule, fp8::Pass pass, std::span<fp8::Magnitude> maxima)
      : rule_(rule), measures_(pass == fp8::Pass::Measure), maxima_(maxima) {}

  void run(const PieceRow& band) const {
    const fp8::Rectangle& rectangle = *band.rectangle;
    const std::int64_t across = rectangle.columns.pieces();
    std::array<fp8::Piece, kPiecesTogether> pieces;
    for (std::int64_t first = 0; first < across; first += kPiecesTogether) {
      const std::int64_t count = std::min(kPiecesTogether, across - first);
      for (std::int64_t i = 0; i < count; ++i) pieces.at(i) = rectangle.piece(band.down, first + i);
      const auto some = std::span(pieces).first(count);
      const auto maxima = maxima_.subspan(rectangle.first_piece + (band.down * across) + first);
      if (measures_) measure(rectangle, some, maxima);
      encode(rectangle, some, maxima);
    }
  }

 private:
  void measure(const fp8::Rectangle& rectangle, std::span<const fp8::Piece> pieces,
               std::span<fp8::Magnitude> maxima) const {
    for (std::int64_t row = 0; row < pieces.front().rows; row += kStripRows) {
      for (std::size_t i = 0; i < pieces.size(); ++i) {
        const fp8::Piece strip = rows_of(pieces[i], row, kStripRows);
        maxima[i] = std::max(maxima[i], kernels_.measure(strip, rectangle.dtype));
      }
    }
  }

  void encode(const fp8::Rectangle& rectangle, std::span<const fp8::Piece> pieces,
              std::span<const fp8::Magnitude> maxima) const {
    std::array<float, kPiecesTogether> scales{};  // 0 for those that this pass leaves alone.
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      if (pieces[i].is_whole != measures_ || !fp8::is_finite(maxima[i])) continue;
      scales.at(i) = rule_.scale_for(maxima[i]);
      if (pieces[i].scale == 0) continue;
      store(std::as_bytes(std::span(scales).subspan(i, 1)), sizeof(float), pieces[i].scale,
            rectangle.of_scales);
    }
    for (std::int64_t row = 0; row < pieces.front().rows; row += kStripRows) {
      for (std::size_t i = 0; i < pieces.size(); ++i) {
        if (scales.at(i) == 0) continue;
        const fp8::Piece strip = rows_of(pieces[i], row, kStripRows);
        if (rectangle.of_codes.marks == 0) {
          kernels_.encode(strip, rectangle.dtype, scales.at(i));
        } else {
          encode_and_mark(rectangle, strip, scales.at(i));
        }
      }
    }
  }

  /// The old codes may lie where the new ones go, so these stop over in the first cache.
  void encode_and_mark(const fp8::Rectangle& rectangle, const fp8::Piece& strip,
                       float scale) const {
    std::array<std::byte, kStripRows * kCodesCompared> codes;
    for (std::int64_t column = 0; column < strip.columns; column += kCodesCompared) {
      fp8::Piece some = strip;
      some.values += column * strip.column_stride;
      some.columns = some.code_stride = std::min(kCodesCompared, strip.columns - column);
      some.codes = std::bit_cast<std::uint64_t>(codes.data());
      kernels_.encode(some, rectangle.dtype, scale);
      for (std::int64_t row = 0; row < strip.rows; ++row) {
        store(std::span(codes).subspan(row * some.columns, some.columns), 1,
              strip.codes + (row * strip.code_stride) + column, rectangle.of_codes);
      }
    }
  }

  const Fp8Kernels& kernels_ = fp8_kernels().front();
  fp8::ScaleRule rule_;
  bool measures_;
  std::span<fp8::Magnitude> maxima_;
};

}  // namespace

void quantize_on_host(std::span<const fp8::Rectangle> rectangles, fp8::ScaleRule rule,
                      fp8::Pass pass, std::span<fp8::Magnitude> maxima, net::Reactor& reactor) {
  std::vector<PieceRow> bands;
  std::int64_t values = 0;
  for (const fp8::Rectangle& rectangle : rectangles) {
    values += rectangle.rows.size * rectangle.columns.size;
    for (std::int64_t down = 0; down < rectangle.rows.pieces(); ++down) {
      bands.push_back({&rectangle, down});
    }
  }
  const HostPass host_pass(rule, pass, maxima);
  reactor.run_in_parallel(bands.size(), (values / kValuesPerThread) - 1,
                          [&](std::size_t i) { host_pass.run(bands[i]); });
}

}  // namespace shardwire::engine
