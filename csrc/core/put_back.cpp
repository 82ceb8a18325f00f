// The part of the Inbox that undoes a delivery whose receive has not been collected.
#include "core/inbox.h"

namespace tx {

void Inbox::take_back(Transfer& receive, const Message::Download& download) {
  if (receive.match) return receive.match->take_back(download);
  receive.match = std::make_shared<Incoming>(receive.head);
  receive.match->peer = receive.peer;
  receive.match->route = receive.carriage.route;
  receive.match->arrival = receive.arrival;
}

void Inbox::put_back(Transfer& receive, Error why) {
  restore(receive.match);
  ledger_.set_error(receive, std::move(why));
  match_all();
}

void Inbox::match_again(const TransferPtr& receive) {
  auto reopen = [this](const TransferPtr& ended) {
    if (ended->match) restore(ended->match);
    if (ended->cancellation) return ledger_.set_error(*ended, *ended->cancellation);
    ledger_.reopen(*ended);
    mailbox_.add(ended);
    look_at(ended->tag, ended->peer);
  };
  const IncomingPtr overtaken = first_overtaken(*receive);
  if (const TransferPtr later = overtaken ? overtaken->delivered_to.lock() : nullptr) {
    overtaken->take_back(nullptr);  // all of it is in blocks already
    reopen(later);
  }
  reopen(receive);
  match_all();
}

void Inbox::collect(const Transfer& receive) {
  if (receive.match) forget_put_back(*receive.match);
}

void Inbox::restore(const IncomingPtr& message) {
  put_back_.emplace(Mailbox::key_of(*message), message);
  has_put_back_ = message->put_back = true;
  message->delivered_to.reset();
  set_stage(*message, Stage::kLanded);
  mailbox_.add_again(message);
  budget_.charge(*message, true);
  look_at(message->tag, message->peer);
}

void Inbox::forget_put_back(const Incoming& message) {
  put_back_.erase(Mailbox::key_of(message));
  has_put_back_ = !put_back_.empty();
}

// A message that was put back ahead of the receive's own, and that no earlier receive has taken.
IncomingPtr Inbox::first_overtaken(const Transfer& receive) const {
  if (receive.error && receive.error->fault() != Fault::kPeerLost) return nullptr;
  const Mailbox::Key own{receive.peer.get(), receive.tag,
                         receive.error ? UINT64_MAX : receive.arrival};
  for (auto next = put_back_.lower_bound({receive.peer.get(), receive.tag, 0});
       next != put_back_.end() && next->first < own; ++next) {
    const IncomingPtr& message = next->second;
    const TransferPtr other = message->taker ? message->taker : message->delivered_to.lock();
    if (!other || other->id > receive.id) return message;
  }
  return nullptr;
}

}  // namespace tx
