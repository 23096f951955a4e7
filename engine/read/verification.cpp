#include "engine/read/verification.hpp"

#include "engine/memory/publication_digests.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

constexpr std::int64_t kShardBytesPerRequest = 256 * kMiB;

}  // namespace

Verification::Verification(const PlanSource& source, const Destinations& destinations)
    : destinations_(&destinations),
      address_(source.owner.address),
      pieces_(source.pieces()),
      expected_(pieces_.size()) {}

std::map<std::size_t, Bytes> Verification::requests(LeaseId lease) const {
  std::map<std::size_t, Bytes> requests;
  for (std::size_t next = 0; next < pieces_.size();) {
    const std::size_t first = next;
    wire::DigestRequestT request;
    request.lease = lease;
    for (std::int64_t bytes = 0; next < pieces_.size(); ++next) {
      const Piece& piece = pieces_[next];
      if (next == first || piece.entry != pieces_[next - 1].entry) {
        if (bytes >= kShardBytesPerRequest) break;
        bytes += piece.entry.form().bytes();
      }
      request.parts.push_back(std::make_unique<wire::DigestPartT>(
          wire::DigestPartT{.manifest = piece.entry.manifest->id,
                            .entry = piece.entry.number,
                            .selection = flatten(*piece.part)}));
    }
    requests.emplace(first, net::encode(request));
  }
  return requests;
}

void Verification::accept(std::size_t first_piece, const net::Reply& reply) {
  const auto sums = net::decode<wire::DigestsT>(reply.body()).sums;
  if (sums.size() > pieces_.size() - first_piece) {
    invalid("the volume at {} sent too many digests", address_);
  }
  for (std::size_t i = 0; i < sums.size(); ++i) expected_[first_piece + i] = sums[i];
}

void Verification::measure(const std::function<void()>& between) {
  DigestBatch batch;
  for (const Piece& piece : pieces_) {
    const Destinations::Target& target = destinations_->targets()[piece.target];
    batch.add(piece.entry.form().type, target.shard, target.region->data(), target.region->device(),
              *piece.part);
    between();
  }
  landed_ = batch.flush();
}

void Verification::conclude(std::map<std::size_t, std::uint64_t>& sums) const {
  for (std::size_t i = 0; i < pieces_.size(); ++i) {
    const Piece& piece = pieces_[i];
    if (expected_[i] != landed_[i]) {
      fail(ErrorCode::VerifyFailed,
           "{} of '{}' does not match its digest from the volume at {}: it was changed there "
           "outside an update, or damaged on the way",
           layout::to_string(*piece.part), destinations_->targets()[piece.target].key, address_);
    }
    sums[piece.target] += landed_[i];
  }
}

}  // namespace shardwire::engine
