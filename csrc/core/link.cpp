#include "core/link.h"

namespace tx {

Link::Link(Opening opening, Inbox& inbox, Transports& transports, const Publications& publications)
    : id(opening.id),
      framer(std::move(opening.channel)),
      sender(framer, transports.ledger, publications, opening.route, opening.salt),
      inflow{framer,
             std::move(opening.peer),
             opening.route,
             opening.salt,
             opening.prefers_backend,
             opening.process,
             std::move(opening.why_not_direct)},
      why_not_shm(std::move(opening.why_not_shm)),
      prefers_backend(opening.prefers_backend),
      history(std::move(opening.history)),
      inbox_(inbox),
      transports_(transports) {
  sender.read_by_backend = prefers_backend;
  sender.history = history.get();
  inflow.add_importer = [this] { importer(); };
}

void Link::close(const Error& error) {
  sender.fail_all(error);
  inbox_.close(inflow, error);
  if (sender.exporter) sender.exporter->hang_up();
  if (inflow.importer) inflow.importer->hang_up();
  if (control_) control_->hang_up();
}

const ControlLinkPtr& Link::control() {
  if (control_) return control_;
  const bool direct_copy = inflow.route == Route::kShm && inflow.why_not_direct.empty();
  const ControlLink::Facts facts{inflow.route, history, !inflow.peer, inflow.process, direct_copy};
  return control_ = std::make_shared<ControlLink>(transports_, framer, sender, facts);
}

const ImporterPtr& Link::importer() {
  if (!inflow.importer)
    inflow.importer = std::make_shared<Importer>(control(), inflow.reads_by_backend);
  return inflow.importer;
}

Cursor* Link::sink(const Frame& frame, size_t size) { return inbox_.sink(inflow, frame, size); }

void Link::handle(const Frame& frame, std::string& body) {
  // A ticket lets its holder fetch and nothing else; its owner may only answer.
  const bool reader = !inflow.peer;
  const bool member = !reader && inflow.peer->role == Peer::Role::kMember;
  if (frame.type >= FrameType::kProfile) {
    require(inflow.importer != nullptr, "an answer to nothing");
    return inflow.importer->handle(frame, body, inflow.offers.size());
  }
  if (frame.type >= FrameType::kQuery && frame.type < FrameType::kUseLink) {
    require(reader || member, "a request from a ticket's owner");
    if (!sender.exporter) sender.exporter = std::make_shared<Exporter>(control());
    return sender.exporter->handle(frame, body, sender.offer(frame.id));
  }
  switch (frame.type) {
    case FrameType::kHead:
    case FrameType::kData:
    case FrameType::kCommit:
    case FrameType::kWithdraw:
      require(!reader, "a message from a ticket's holder");
      return inbox_.handle(inflow, frame, body);
    case FrameType::kStarved:
      require(member, "flow control on a ticket's link");
      return inbox_.handle(inflow, frame, body);
    case FrameType::kCredit:
    case FrameType::kWant:
      require(member, "flow control on a ticket's link");
      return sender.handle(frame, body);
    case FrameType::kFetch:
      require(reader, "a fetch on a link for messages");
      if (assemble(frame, body)) sender.handle(frame, std::exchange(whole_, {}));
      return;
    case FrameType::kUseLink:
      sender.read_by_backend = false;
      return;
    case FrameType::kBye:
      if (!body.empty()) throw Error(Fault::kPeerLost, "it had to hang up. Over there: ", body);
      if (inflow.peer) inflow.peer->closed = true;
      said_goodbye = true;
      throw Error(Fault::kPeerLost, "it closed its endpoint");
    default:
      return sender.handle(frame, body);
  }
}

void Link::take_leave(std::string_view excuse) noexcept try {
  framer.post(FrameType::kBye, 0, 0, excuse);
  framer.flush();
} catch (const std::exception&) {
  // The peer will see the link end, and not know why.
}

// The fragments of a control frame follow each other. True after the last.
bool Link::assemble(const Frame& frame, std::string_view fragment) {
  require(whole_.size() + fragment.size() <= kMaxRequest, "a request is too long");
  whole_ += fragment;
  return !(frame.flags & kMore);
}

}  // namespace tx
