#include "endpoint/open_check.hpp"

#include <array>
#include <cstring>
#include <map>
#include <utility>

#include "datapath/memory/generation.hpp"
#include "datapath/transfer/transfer.hpp"

namespace shardwire::endpoint {

using datapath::kGenerationBytes;

OpenCheck::OpenCheck(datapath::DataPath& data_path, const datapath::PeerAddress& peer,
                     const Remotes& remotes)
    : data_path_(data_path) {
  std::map<std::uint64_t, const Descriptor*> regions;
  for (const auto& remote : remotes) regions[remote->id] = remote.get();
  words_ = data_path.scratch().allocate(std::ssize(regions) * kGenerationBytes);
  std::vector<datapath::ReadItem> items;
  for (const auto& [id, region] : regions) {
    const std::int64_t offset = words_.offset + (std::ssize(ids_) * kGenerationBytes);
    items.push_back(
        {region->word_region, words_.region, {region->word_offset, offset, kGenerationBytes}});
    ids_.push_back(id);
  }
  batch_.emplace(data_path, peer, std::move(items), Method::Auto);
}

Report OpenCheck::run(const Deadline& deadline) {
  Report report = datapath::transfer(data_path_, std::array{&*batch_}, deadline);
  if (std::memcmp(words_.data(), ids_.data(), ids_.size() * kGenerationBytes) != 0) {
    throw stale_descriptor_error(batch_->owner().address, false);
  }
  return report;
}

Error stale_descriptor_error(const std::string& address, bool partial) {
  return {ErrorCode::VersionRevoked,
          fmt::format("the endpoint at {} has closed a region or remapped its memory, so its "
                      "descriptor is stale; get a new one",
                      address),
          partial};
}

}  // namespace shardwire::endpoint
