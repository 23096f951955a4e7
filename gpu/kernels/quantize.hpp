#pragma once

#include <cstdint>

#include "core/tensor/block_fp8.hpp"
#include "gpu/kernels/copy.hpp"

// What the threads of the block FP8 kernel do. A block of threads takes one piece, and reads it
// for the second time from the cache. It compiles for the host too, where it can be tested.
// NOLINTBEGIN(modernize-avoid-c-arrays): these stay in a GPU's registers and shared memory.
namespace shardwire::gpu {

struct QuantizeJob {
  fp8::Rectangle rectangle;
  fp8::ScaleRule rule;
  fp8::Pass pass = fp8::Pass::Measure;
  std::uint32_t first_block = 0;
  std::uint64_t maxima = 0;  ///< The table of largest magnitudes.
};

inline constexpr std::uint32_t kFoldThreads = 16;

/// A block's shared memory.
struct Maxima {
  fp8::Magnitude of_threads[kBlockThreads];
  fp8::Magnitude folded[kFoldThreads];
};

/// There is a barrier between each and the next.
enum class QuantizeStep : std::uint8_t { Measure, Fold, Encode };

/// Adjacent elements that one instruction loads or stores.
template <class Element, std::uint32_t Count>
struct alignas(Count * sizeof(Element)) Vector {
  Element elements[Count];
};

/// Calls `visit(values, address of their codes)` for this thread's share of the piece.
template <class Format, std::uint32_t Count, class Visitor>
SHARDWIRE_KERNEL_CODE void visit_vectors(const fp8::Piece& piece, std::uint32_t thread,
                                         Visitor& visit) {
  const auto across = static_cast<std::uint32_t>(piece.columns) / Count;
  const auto vectors = static_cast<std::uint32_t>(piece.rows) * across;
  for (std::uint32_t index = thread; index < vectors; index += kBlockThreads) {
    const std::int64_t row = index / across;
    const std::int64_t column = std::int64_t{index % across} * Count;
    const auto bits = unit_at<const Vector<typename Format::Bits, Count>>(
        piece.values + (row * piece.row_stride) + (column * piece.column_stride));
    float values[Count];
    SHARDWIRE_UNROLL
    for (std::uint32_t i = 0; i < Count; ++i) values[i] = Format::widen(bits.elements[i]);
    visit(values, piece.codes + (row * piece.code_stride) + column);
  }
}

template <class Format, class Visitor>
SHARDWIRE_KERNEL_CODE void visit_piece_as(const fp8::Piece& piece, std::uint32_t thread,
                                          Visitor& visit) {
  constexpr std::int64_t kSize = sizeof(typename Format::Bits);
  constexpr std::uint32_t kCount = sizeof(Wide) / kSize;
  const bool aligned = (piece.values | piece.row_stride) % sizeof(Wide) == 0 &&
                       (piece.codes | piece.code_stride | piece.columns) % kCount == 0;
  if (aligned && piece.column_stride == kSize) {
    visit_vectors<Format, kCount>(piece, thread, visit);
  } else {
    visit_vectors<Format, 1>(piece, thread, visit);
  }
}

template <class Visitor>
SHARDWIRE_KERNEL_CODE void visit_piece(const fp8::Piece& piece, DType dtype, std::uint32_t thread,
                                       Visitor& visit) {
  if (dtype == DType::BFloat16) {
    visit_piece_as<floats::BFloat16>(piece, thread, visit);
  } else if (dtype == DType::Float16) {
    visit_piece_as<floats::Float16>(piece, thread, visit);
  } else if (dtype == DType::Float32) {
    visit_piece_as<floats::Native<float>>(piece, thread, visit);
  } else {
    visit_piece_as<floats::Native<double>>(piece, thread, visit);
  }
}

struct Measurer {
  fp8::Magnitude largest = 0;

  template <std::uint32_t Count>
  SHARDWIRE_KERNEL_CODE void operator()(const float (&values)[Count], std::uint64_t /*codes*/) {
    SHARDWIRE_UNROLL
    for (const float value : values) take(fp8::magnitude_of(value));
  }
  SHARDWIRE_KERNEL_CODE void take(fp8::Magnitude next) {
    largest = next > largest ? next : largest;
  }
};

template <class Element, std::uint32_t Count>
SHARDWIRE_KERNEL_CODE void store_vector(const Vector<Element, Count>& vector, std::uint64_t address,
                                        const fp8::Comparison& comparison) {
  if (comparison.marks != 0) {
    const std::uint64_t offset = address - comparison.first;
    const auto before = unit_at<const Vector<Element, Count>>(comparison.before + offset);
    std::uint32_t changed = 0;
    SHARDWIRE_UNROLL
    for (std::uint32_t i = 0; i < Count; ++i) {
      if (before.elements[i] != vector.elements[i]) changed |= 1U << i;
    }
    if (changed != 0) mark_elements(comparison.marks, offset / sizeof(Element), changed);
  }
  unit_at<Vector<Element, Count>>(address) = vector;
}

struct Encoder {
  float scale = 1;
  fp8::Comparison comparison;

  template <std::uint32_t Count>
  SHARDWIRE_KERNEL_CODE void operator()(const float (&values)[Count], std::uint64_t codes) const {
    Vector<std::uint8_t, Count> vector{};
    SHARDWIRE_UNROLL
    for (std::uint32_t i = 0; i < Count; ++i) vector.elements[i] = fp8::encode(values[i], scale);
    store_vector(vector, codes, comparison);
  }
};

/// What the threads of one block work on.
struct QuantizeTask {
  fp8::Piece piece;
  std::uint64_t largest = 0;  ///< The piece's entry in the table.
};

/// `block` counts over the whole launch.
SHARDWIRE_KERNEL_CODE QuantizeTask task_of(const QuantizeJob& job, std::uint32_t block) {
  block -= job.first_block;
  const auto across = static_cast<std::uint32_t>(job.rectangle.columns.pieces());
  return {job.rectangle.piece(block / across, block % across),
          job.maxima + ((job.rectangle.first_piece + block) * sizeof(fp8::Magnitude))};
}

/// One thread's share of one step.
SHARDWIRE_KERNEL_CODE void run_thread(const QuantizeJob& job, const QuantizeTask& task,
                                      std::uint32_t thread, QuantizeStep step, Maxima& maxima) {
  const bool measures = job.pass == fp8::Pass::Measure;
  if (!measures && (step != QuantizeStep::Encode || task.piece.is_whole)) return;
  Measurer measurer;
  if (step == QuantizeStep::Measure) {
    visit_piece(task.piece, job.rectangle.dtype, thread, measurer);
    maxima.of_threads[thread] = measurer.largest;
    return;
  }
  if (step == QuantizeStep::Fold) {
    if (thread >= kFoldThreads) return;
    for (std::uint32_t i = thread; i < kBlockThreads; i += kFoldThreads) {
      measurer.take(maxima.of_threads[i]);
    }
    maxima.folded[thread] = measurer.largest;
    return;
  }
  if (measures) {
    for (const fp8::Magnitude folded : maxima.folded) measurer.take(folded);
    if (thread == 0) unit_at<fp8::Magnitude>(task.largest) = measurer.largest;
    if (!task.piece.is_whole) return;
  } else {
    measurer.take(unit_at<const fp8::Magnitude>(task.largest));
  }
  Encoder encoder{job.rule.scale_for(measurer.largest), job.rectangle.of_codes};
  if (thread == 0 && task.piece.scale != 0) {
    const Vector<float, 1> scale{{encoder.scale}};
    store_vector(scale, task.piece.scale, job.rectangle.of_scales);
  }
  visit_piece(task.piece, job.rectangle.dtype, thread, encoder);
}

}  // namespace shardwire::gpu
// NOLINTEND(modernize-avoid-c-arrays)
