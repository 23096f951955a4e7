#include "datapath/transfer/active_step.hpp"

#include <array>
#include <cstring>
#include <utility>

#include "datapath/memory/generation.hpp"
#include "datapath/reports.hpp"
#include "datapath/transfer/patching.hpp"

namespace shardwire::datapath {
namespace {

BorrowedSlot borrow(std::weak_ptr<Peer> owner, const wire::SlotT& slot) {
  const Hold loan = on_release([owner = std::move(owner), slot] {
    if (const auto peer = owner.lock()) peer->notify(wire::Verb::ReleaseSlot, net::encode(slot));
  });
  const auto both = std::make_shared<std::pair<wire::SlotT, Hold>>(slot, loan);
  return {both, &both->first};
}

}  // namespace

ActiveStep::ActiveStep(StepContext& context, std::uint64_t id, PeerBatch& batch, Step step,
                       StagingPool::Slot staging)
    : context_(context),
      id_(id),
      batch_(batch),
      step_(std::move(step)),
      staging_(std::move(staging)) {}

std::int64_t ActiveStep::staging_bytes() const {
  return step_.wire_bytes * ((way_.route.staged ? 1 : 0) + (way_.route.owner_slot ? 1 : 0));
}

void ActiveStep::start() {
  const auto known = batch_.step_digests().find(step_.number);
  if (known != batch_.step_digests().end() && batch_.base().bases == 0) {
    patched_digest_ = known->second;
    read_bytes_ = 0;
    unpack();
  } else if (way_.route.owner_slot) {
    request_pack();
  } else {
    or_fall_back([this] { read_data(); });
  }
}

bool ActiveStep::advance(Stage ended, StepEvent event, Traffic& traffic,
                         const AskOwner& ask_owner) {
  if (ended == Stage::Idle) {
    borrowed_ = std::move(event.borrowed);
    or_fall_back([&] {
      if (event.slot_refusal) throw Error(*event.slot_refusal);
      note_reply();
      if (read_bytes_ == 0) {
        borrowed_.reset();
        unpack();
      } else if (ask_owner([this](const Deadline& deadline) { import_borrowed(deadline); })) {
        read_data();
      }
    });
    return false;
  }
  if (ended == Stage::Reading) {
    traffic.wire_bytes += read_bytes_;
    traffic.operations += event.outcome.operations;
    add_nics(traffic, event.outcome.nic, event.outcome.peer_nic);
    if (borrowed_) {
      or_fall_back([this] { read_generation(); });
      return false;
    }
  }
  if (ended == Stage::Checking) {
    const std::uint64_t lent = std::exchange(borrowed_, nullptr)->generation;
    if (std::memcmp(generation_.data(), &lent, sizeof lent) != 0) {
      request_pack();
      return false;
    }
  }
  if (staging_ && ended != Stage::Unpacking) {
    unpack();
    return false;
  }
  if (event.had_other_base) {
    packing_ = wire::Packing::Digested;
    request_pack();
    return false;
  }
  for (std::size_t i = 0; i < event.digests.size(); ++i) {
    batch_.digests()[step_.pieces[i].item->destination] += event.digests[i];
  }
  traffic.useful_bytes += step_.useful_bytes;
  return true;
}

bool ActiveStep::cancel() {
  if (stage_ == Stage::Reading || stage_ == Stage::Checking) way_.link->channel->cancel(job_);
  return stage_ == Stage::Idle;
}

/// Staging is registered on first use, so a transport can refuse it in the middle of a batch.
void ActiveStep::or_fall_back(const std::function<void()>& start_stage) {
  try {
    start_stage();
  } catch (const Error& error) {
    const bool falls_back = is_transport_failure(error);
    if (falls_back && way_.slots.any_gpu()) {
      batch_.avoid_gpu_slots(error);
    } else if (falls_back) {
      batch_.avoid(*way_.link->transport, error);
    }
    context_.events->push(
        {id_, {falls_back ? Error(ErrorCode::PeerLost, error.what()) : error, falls_back}});
  }
}

void ActiveStep::request_pack() {
  const std::shared_ptr<Peer>& peer = batch_.peer();
  peer->call(wire::Verb::Pack, step_.pack_request(batch_.kept_lists(), packing_),
             [events = context_.events, id = id_, owner = std::weak_ptr(peer),
              on_gpu = way_.slots.owner.is_gpu()](const net::Reply& reply) {
               StepEvent event{.step = id};
               try {
                 event.borrowed = borrow(owner, net::decode<wire::SlotT>(reply.body()));
               } catch (const Error& error) {
                 (on_gpu && is_transport_failure(error) ? event.slot_refusal
                                                        : event.outcome.error) = error;
               }
               events->push(std::move(event));
             });
}

void ActiveStep::note_reply() {
  if (borrowed_->list_is_kept) batch_.kept_lists().steps.insert(step_.number);
  if (!way_.route.delta) return;
  batch_.step_digests()[step_.number] = borrowed_->digest;
  const bool is_delta = borrowed_->is_delta && packing_ == wire::Packing::Delta;
  patched_digest_ = is_delta ? std::optional(borrowed_->digest) : std::nullopt;
  read_bytes_ = is_delta ? borrowed_->bytes : step_.wire_bytes;
  if (read_bytes_ < 0 || read_bytes_ > step_.wire_bytes) invalid("the owner's delta is too long");
}

void ActiveStep::import_borrowed(const Deadline& deadline) {
  const std::array regions = {borrowed_->region, borrowed_->word_region};
  const std::vector<Import> imports = batch_.peer()->import(
      *way_.link, std::span(regions).first(regions[0] == regions[1] ? 1 : 2), deadline);
  for (const Import& import : imports) {
    if (import.refusal) throw Error(*import.refusal);
  }
  packed_ = imports.front().memory;
  lent_word_ = imports.back().memory;
  if (packed_->size() < way_.slot_bytes()) invalid("the owner's staging slot is too small");
  if (imports.front().device != way_.slots.owner || imports.back().device.is_gpu()) {
    invalid("the owner's staging slot is not where it was asked for");
  }
  layout::check_bounds({0, kGenerationBytes}, borrowed_->word_offset, layout::Side::Source,
                       lent_word_->size());
  if (way_.slots.owner.is_gpu() && !packed_->model_into(way_.device, deadline).readable) {
    fail(ErrorCode::Unsupported, "{} cannot reach the owner's slot", way_.link->transport->name());
  }
}

void ActiveStep::submit(Stage stage, std::vector<transport::Segment> segments) {
  job_ = way_.link->channel->read(
      {.segments = std::move(segments),
       .gather = way_.route.method == Method::Pack && !way_.route.owner_slot,
       .large = context_.large && !staging_,
       .write = batch_.flow() == Flow::Write,
       .done = [events = context_.events, id = id_](transport::Outcome outcome) {
         events->push({.step = id, .outcome = std::move(outcome)});
       }});
  stage_ = stage;
}

void ActiveStep::read_data() {
  const auto* staging = staging_ ? staging_->region->registration(*way_.link->transport) : nullptr;
  if (staging_ && staging == nullptr) {
    fail(ErrorCode::Unsupported, "{} cannot reach this end's slot", way_.link->transport->name());
  }
  context_.touched = context_.touched || staging == nullptr;
  if (packed_ && staging != nullptr) {
    submit(Stage::Reading, {{packed_.get(), staging, {.run_length = read_bytes_}}});
    return;
  }
  if (!step_.is_copied_in_place(packed_.get())) {
    submit(Stage::Reading, step_.segments(packed_.get(), staging));
    return;
  }
  context_.data_path.network().reactor->post(
      [this, events = context_.events, large = context_.large] {
        step_.copy_in_place(packed_.get(), large);
        events->push({id_, {.operations = step_.pieces.size()}});
      });
  stage_ = Stage::Reading;
}

void ActiveStep::read_generation() {
  generation_ = context_.data_path.scratch().allocate(kGenerationBytes);
  const auto* word = generation_.region->registration(*way_.link->transport);
  submit(
      Stage::Checking,
      {{lent_word_.get(), word, {borrowed_->word_offset, generation_.offset, kGenerationBytes}}});
}

void ActiveStep::unpack() {
  context_.touched =
      context_.touched ||
      (read_bytes_ > 0 && batch_.list().destination(*step_.pieces.front().item).region);
  const auto post = way_.device.is_gpu() ? &net::Reactor::post_blocking : &net::Reactor::post;
  std::invoke(post, *context_.data_path.network().reactor,
              [this, events = context_.events, large = context_.large] {
                StepEvent event{.step = id_};
                try {
                  if (patched_digest_) {
                    const std::span delta(staging_->region->data(), read_bytes_);
                    event.had_other_base = patch(step_, delta) != *patched_digest_;
                  } else {
                    event.digests = step_.unpack(*staging_->region, large);
                    mark_all(step_);
                  }
                } catch (...) {
                  event.outcome.error = current_error();
                }
                events->push(std::move(event));
              });
  stage_ = Stage::Unpacking;
}

}  // namespace shardwire::datapath
