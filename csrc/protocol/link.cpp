#include "protocol/link.h"

namespace tx {

Link::Link(Opening opening, Receiver& receiver, Writes& writes, Transports& transports,
           const Publications& publications)
    : id(opening.id),
      framer(std::move(opening.channel)),
      sender(framer, transports.transfers, publications, opening.route, opening.salt),
      receive_state{framer,
                    std::move(opening.peer),
                    opening.route,
                    opening.salt,
                    opening.prefers_backend,
                    opening.process,
                    std::move(opening.why_not_direct),
                    opening.round_trip},
      why_not_shm(std::move(opening.why_not_shm)),
      prefers_backend(opening.prefers_backend),
      history(std::move(opening.history)),
      receiver_(receiver),
      writes_(writes),
      transports_(transports) {
  sender.read_by_backend = prefers_backend;
  sender.history = history.get();
  receive_state.add_importer = [this] { importer(); };
  if (opening.route != LinkRoute::kTcp) return;
  data =
      std::make_shared<DataConnections>(sender, receiver, receive_state, transports, history.get());
  sender.data_connections = data.get();
}

bool Link::read() {
  const bool worked = framer.read(*this);
  return (data && data->read()) || worked;
}

// The data connections go first, since the end of a stream may post a frame on the link.
bool Link::write() {
  const bool worked = data && data->has_output() && data->write();
  return (sender.has_output() && sender.write()) || worked;
}

bool Link::prepare_to_sleep() {
  return framer.channel().prepare_to_sleep(sender.has_output()) &&
         (!data || data->prepare_to_sleep());
}

void Link::trim() {
  framer.trim();
  if (data) data->trim();
}

void Link::close(const Error& error) {
  sender.fail_all(error);
  if (data) data->on_link_closed();
  receiver_.close(receive_state, error);
  writes_.on_link_closed(receive_state);
  if (sender.exporter) sender.exporter->on_link_closed();
  if (receive_state.importer) receive_state.importer->on_link_closed();
  if (control_) control_->on_link_closed();
}

const ControlLinkPtr& Link::control() {
  if (control_) return control_;
  const bool direct_copy =
      receive_state.route == LinkRoute::kShm && receive_state.why_not_direct.empty();
  const ControlLink::Properties properties{receive_state.route, history, !is_between_members(),
                                           receive_state.process, direct_copy};
  return control_ = std::make_shared<ControlLink>(transports_, framer, sender, properties);
}

const ImporterPtr& Link::importer() {
  if (!receive_state.importer)
    receive_state.importer = std::make_shared<Importer>(control(), receive_state.reads_by_backend);
  return receive_state.importer;
}

void Link::handle(const Frame& frame, std::string& body) {
  // On a link that a ticket opened, the ticket's holder may only fetch and write, and the owner may
  // only answer.
  const bool reader = !receive_state.peer;
  const bool member = is_between_members();
  if (frame.type >= FrameType::kProfile && frame.type <= FrameType::kReleased) {
    require(receive_state.importer != nullptr, "an answer to nothing");
    return receive_state.importer->handle(frame, body, receive_state.offers.size());
  }
  if (frame.type >= FrameType::kQuery && frame.type < FrameType::kUseLink) {
    require(reader || member || sender.has_written(), "a request from a ticket's owner");
    if (!sender.exporter) sender.exporter = std::make_shared<Exporter>(control());
    return sender.exporter->handle(frame, body, sender.offer(frame.id));
  }
  switch (frame.type) {
    case FrameType::kHead:
    case FrameType::kData:
    case FrameType::kCommit:
    case FrameType::kWithdraw:
      require(!reader || receive_state.last_write != 0, "a message from a ticket's holder");
      return receiver_.handle(receive_state, frame, body);
    case FrameType::kStarved:
      require(member, "flow control on a ticket's link");
      return receiver_.handle(receive_state, frame, body);
    case FrameType::kCredit:
    case FrameType::kWant:
      require(member, "flow control on a ticket's link");
      return sender.handle(frame, body);
    case FrameType::kFetch:
      require(reader, "a fetch on a link for messages");
      if (assemble(frame, body)) sender.handle(frame, std::exchange(request_, {}));
      return;
    case FrameType::kWrite:
      require(reader, "a write on a link for messages");
      if (!assemble(frame, body)) return;
      return writes_.on_write(receive_state, history, frame, std::exchange(request_, {}));
    case FrameType::kDialData:
    case FrameType::kDataClosed:
      require(data != nullptr, "data connections on an shm link");
      return data->handle_link_frame(frame, body);
    case FrameType::kUseLink:
      sender.read_by_backend = false;
      return;
    case FrameType::kBye:
      if (!body.empty()) throw Error(ErrorCode::kPeerLost, "it had to hang up. Over there: ", body);
      if (receive_state.peer) receive_state.peer->closed = true;
      received_bye = true;
      throw Error(ErrorCode::kPeerLost, "it closed its endpoint");
    default:
      return sender.handle(frame, body);
  }
}

void Link::send_bye(std::string_view reason) noexcept try {
  framer.post(FrameType::kBye, 0, 0, reason);
  framer.flush();
} catch (const std::exception&) {
  // The peer will see the link end, and not know why.
}

// The fragments of a Fetch or a Write arrive in a row. Returns true after the last.
bool Link::assemble(const Frame& frame, std::string_view fragment) {
  require(request_.size() + fragment.size() <= kMaxRequest, "a request is too long");
  request_ += fragment;
  return !(frame.flags & kMore);
}

}  // namespace tx
