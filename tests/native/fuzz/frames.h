// The fuzz target 'f', which plays an authenticated peer against a real Link, Receiver and Sender.
//
// The input is a script. What a frame does depends on which transfers are waiting for it, so the
// script controls both the peer and the local endpoint. A transfer's memory is freed as soon as the
// transfer and its leases end, so any later access is a use after free. At the end of the script
// the endpoint closes, which must end every transfer and leak nothing. Single-threaded.
//
// input.h defines the fields BYTE, NUMBER, STRING and VALUE. A script starts with three NUMBERs:
//
//   role     The peer 0: sends and receives, 1: owns what the endpoint fetches, 2: fetches.
//   budget   The endpoint's receive budget is 0: 1 MiB, 1: zero.
//   link     The sum of 1 for tcp instead of shm, 2 to allow the direct copy, 4 to prefer the fake
//            backend, and 8 * M. The backend's Connection::Mode is number (1 + M) % 5, so M is
//            0: kReadByKey, 1: kPush, 2: kLossyPush, 3: kMatchedPush, 4: kRead. If bit 64 is set,
//            the backend also stages at most 16 KiB at a time.
//
// Actions follow, each a letter and its fields. After each action the endpoint reads and writes its
// link. The script stops early if the link is dropped, and an unknown letter does nothing.
//
// The peer's actions send frames. HEADER is three NUMBERs: the frame's flags, id and arg. TYPE is a
// NUMBER, the position in FrameType (protocol/wire.h), which starts:
//
//   0 Head    1 Data    2 Commit    3 Withdraw    4 Starved    5 Fetch       6 Pull
//   7 Ack     8 Pause   9 Decline   : Credit      ; Want       < Progress    = Bye
//
//   F TYPE HEADER STRING      Any frame, with this body.
//   E TYPE HEADER             A frame with an empty body.
//   W TYPE HEADER NUMBER ...  A frame whose body is that many 64-bit words, each given as a NUMBER.
//   H HEADER BYTE VALUE       A well-formed Head, with this tag and value.
//   D HEADER NUMBER           A Data frame of 2^NUMBER bytes, up to 2^18.
//   d HEADER NUMBER NUMBER    Likewise, at an offset.
//   G HEADER VALUE            A Fetch with this selection, and a valid proof for publication `arg`.
//   V HEADER VALUE            Likewise, a Write, whose epoch is its `flags`.
//   R STRING                  Raw bytes.
//
// The application's actions are calls. Transfers are numbered from 1 in the order of their calls,
// and so are publications.
//
//   s BYTE VALUE   Sends the value with this tag (role 0 only).
//   r BYTE VALUE   Receives this tag from any peer, into the value (role 0 only).
//   n BYTE VALUE   The same, but names the peer.
//   f VALUE        Fetches into the value (role 1 only).
//   v VALUE        Writes the value (role 1 only).
//   p VALUE        Publishes the value. With P in place of p, it is writable.
//   u NUMBER       Releases this publication.
//   c NUMBER       Cancels this transfer.
//   o NUMBER       Times this transfer out.
//   x              Starts to close the endpoint. Later calls are ignored.
//
// The other actions control the channel, the copier, the fake backend and the clock.
//
//   w NUMBER   The channel accepts this many more bytes from the endpoint, and then blocks.
//   a          The channel accepts writes again.
//   j          The copier copies one slice.
//   e NUMBER   The next direct copy fails, with 0: EFAULT, 1: EPERM.
//   b          One batch of the backend advances by one step.
//   B          The backend runs until nothing can advance.
//   k          Every operation of the backend fails from here on, until the next 'k'.
//   t          Four seconds pass.
#pragma once

#include "fuzz/parsers.h"

namespace tx::test {

class Script {
 public:
  enum class Role { kMember, kPublisher, kReader };  // of the peer

  explicit Script(Input in)
      : in_(in),
        role_(Role(in_.number() % 3)),
        endpoint_(1, in_.number() % 2 ? 0 : 1 * MiB, fabric_,
                  {{"fake", "shm", "tcp"}, {}, {}, true, ""}) {
    // A new connection is tested by reading a random pattern. The fake getrandom returns only 'S',
    // so filling every read with 'S' makes that trial pass.
    fabric_.scripted_peer = [this](void* to, size_t size) {
      return take_from_quota(size) && std::memset(to, 'S', size);
    };
    endpoint_.set_time(now_);
    on_direct_copy = [this](pid_t, const iovec& to, const iovec&) { return copy_directly(to); };
    const uint64_t bits = in_.number();
    Fabric::Traits& traits = fabric_.routes["fake"];
    traits.mode = Connection::Mode((1 + bits / 8) % 5);
    traits.host = traits.mode == Connection::Mode::kRead ? Access::kDirect : Access::kRegistered;
    traits.chunk_size = bits & 64 ? 16 * KiB : SIZE_MAX;
    const auto role = role_ == Role::kPublisher ? Peer::Role::kPublisher : Peer::Role::kMember;
    if (role_ != Role::kReader) peer_ = std::make_shared<Peer>(role, kDialer);
    endpoint_.connect(1, peer_, 1, {LinkRoute(bits & 1), bool(bits & 2), bool(bits & 4)},
                      std::make_unique<ScriptChannel>(*this));
  }

  void run() {
    while (!in_.empty() && !endpoint_.links.empty()) {
      run_action(in_.byte());
      poll();
    }
    endpoint_.close();
    const Time start = now_;
    while (endpoint_.receiver.copying() || !endpoint_.writes.empty() ||
           !endpoint_.transports.stopped()) {
      check(now_ < start + 1h, "the transports never stop");
      endpoint_.set_time(now_ += 1s);
      endpoint_.copier.work();
      endpoint_.receiver.poll();
      run_transports(true);
    }
    free_ended();
    run_transports(true);
    fabric_.check_empty();
    endpoint_.check_empty();
  }

 private:
  // The endpoint's channel. It reads what the script's peer has sent, and discards what is written.
  struct ScriptChannel final : MemoryChannel {
    explicit ScriptChannel(Script& script) : script(script) {}

    size_t read(std::span<const iovec> pieces) override {
      const size_t size = script.inbound_.copy(static_cast<char*>(pieces[0].iov_base),
                                               pieces[0].iov_len, script.read_);
      script.read_ += size;
      return size;
    }

    size_t write(std::span<const iovec> pieces) override {
      size_t written = 0;
      for (const iovec& piece : pieces) {
        const size_t size = std::min(piece.iov_len, script.write_space_);
        scratch.assign(static_cast<const char*>(piece.iov_base), size);
        script.write_space_ -= size;
        written += size;
      }
      return written;
    }

    Script& script;
    std::string scratch;  // written bytes are copied here, so that AddressSanitizer checks them
  };

  void run_action(char letter) {
    if (letter == 'R') {  // raw bytes
      inbound_ += in_.string();
    } else if (letter == 'F' || letter == 'E') {  // any frame, with or without a body
      const Frame frame = read_header(FrameType(in_.number()));
      send_frame(frame, letter == 'F' ? in_.string() : "");
    } else if (letter == 'H') {  // a well-formed head
      const Frame frame = read_header(FrameType::kHead);
      const std::string tag(1, in_.byte());
      send_frame(frame, head_of(in_.value().payload, tag, true));
    } else if (letter == 'D' || letter == 'd') {  // data, of 2^N bytes
      Frame frame = read_header(FrameType::kData);
      const size_t size = size_t(1) << in_.number() % 19;
      if (letter == 'd') frame.offset = in_.number();
      if (take_from_quota(size)) send_frame(frame, std::string(size, 'D'));
    } else if (letter == 'G' || letter == 'V') {  // a fetch or a write, with a valid proof
      const Frame frame = read_header(letter == 'G' ? FrameType::kFetch : FrameType::kWrite);
      const Secret proof = derive(endpoint_.publications.key_of(frame.arg), bytes_of(Secret{}));
      const WriteHeader header{proof, 1, frame.flags};
      const std::string watermark =
          letter == 'G' && frame.flags & 2 ? request_after(frame.flags / 4) : "";
      send_frame(frame, std::string(letter == 'G' ? bytes_of(proof) : bytes_of(header)) +
                            watermark + request_of(in_.value()));
    } else if (letter == 'W') {  // a frame whose body is 64-bit numbers
      const Frame frame = read_header(FrameType(in_.number()));
      std::string body;
      for (size_t count = in_.number() % 16; count > 0; --count) body += bytes_of(in_.number());
      send_frame(frame, body);
    } else if (letter == 'w') {  // the channel accepts only this many more bytes
      write_space_ = std::min(in_.number(), 1 * MiB);
    } else if (letter == 'a') {  // the channel accepts writes again
      write_space_ = 1 * MiB;
    } else if (letter == 'j') {
      endpoint_.copier.work();
    } else if (letter == 'e') {
      direct_copy_failure_ = in_.number() % 2 ? EPERM : EFAULT;
    } else if (letter == 'b') {  // one piece of a batch moves
      fabric_.step();
    } else if (letter == 'B') {  // the batches move as far as they can
      run_transports(true);
    } else if (letter == 'k') {  // turns injected failures on or off
      fabric_.failure_odds = !fabric_.failure_odds;
    } else if (letter == 't') {
      endpoint_.set_time(now_ += 4s);
    } else if (!endpoint_.closing) {
      run_call(letter);
    }
  }

  void run_call(char letter) {
    const bool member = role_ == Role::kMember;
    if (member && (letter == 's' || letter == 'r' || letter == 'n')) {
      const std::string tag(1, in_.byte());
      const auto value = next_value();
      if (letter == 's' && value->payload.manifest.nodes.empty()) return;
      track(letter == 's'
                ? endpoint_.send(peer_, tag, value->payload)
                : endpoint_.receive(std::vector(letter == 'n', peer_), tag, value->payload),
            value);
    } else if (letter == 'f' && role_ == Role::kPublisher) {
      const auto into = next_value();
      track(endpoint_.fetch(peer_, {}, into->payload), into);
    } else if (letter == 'v' && role_ == Role::kPublisher) {
      const auto value = next_value();
      if (value->payload.manifest.nodes.empty()) return;
      track(endpoint_.write(peer_, {}, value->payload), value);
    } else if (letter == 'p' || letter == 'P') {
      const auto value = next_value();
      if (value->payload.manifest.nodes.empty()) return;
      published_.emplace(endpoint_.publish(value->payload, letter == 'P').publication, value);
    } else if (letter == 'u') {
      const uint64_t publication = in_.number();
      endpoint_.release(publication);
      published_.erase(publication);  // a write that goes on keeps the value alive
    } else if (letter == 'c' || letter == 'o') {
      const auto found = open_.find(in_.number());
      if (found == open_.end()) return;
      endpoint_.cancel(found->second.first,
                       letter == 'c' ? ErrorCode::kCancelled : ErrorCode::kTimeout);
    } else if (letter == 'x') {
      endpoint_.begin_closing();
    }
  }

  std::shared_ptr<Value> next_value() {
    auto value = std::make_shared<Value>(in_.value());
    value->payload.keep_alive = value;
    return value;
  }

  Frame read_header(FrameType type) {
    return {type, uint16_t(in_.number()), 0, in_.number(), in_.number()};
  }

  void send_frame(Frame frame, std::string_view body) {
    frame.size = body.size();
    inbound_.append(bytes_of(frame)).append(body);
  }

  void track(const TransferPtr& transfer, std::shared_ptr<Value> value) {
    open_.try_emplace(transfer->id, transfer, std::move(value));
  }

  void poll() {
    free_ended();
    if (endpoint_.links.empty()) return;
    Link& link = *endpoint_.links.at(1);
    try {
      while (link.read()) free_ended();
      endpoint_.receiver.poll();
      run_transports(false);
      link.write();
    } catch (const Error& error) {
      endpoint_.drop(link, error);
    }
    free_ended();
  }

  // Checks the result of each transfer that has ended, and drops the script's reference to its
  // memory.
  void free_ended() {
    for (uint64_t id : std::exchange(endpoint_.transfers.unclaimed, {})) {
      const auto ended = open_.extract(id);
      check(bool(ended), "a transfer ends twice");
      if (const auto& message = ended.mapped().first->match) check_result(*message);
    }
  }

  // Limits the bytes that one input can have written, and returns false if `size` is over what is
  // left. A head may claim any size, but memory is only consumed once it is written.
  bool take_from_quota(uint64_t size) {
    if (size > bytes_left_) return false;
    bytes_left_ -= size;
    return true;
  }

  int copy_directly(const iovec& to) {
    if (direct_copy_failure_) return std::exchange(direct_copy_failure_, 0);
    if (!take_from_quota(to.iov_len)) return EFAULT;
    std::memset(to.iov_base, 'C', to.iov_len);
    return 0;
  }

  // Runs the scheduler's tasks, the Service's calls and the polled requests until all are idle.
  // With `with_batches`, the fake backend's batches move too.
  void run_transports(bool with_batches) {
    for (bool worked = true; worked;) {
      worked = endpoint_.transports.run();
      free_ended();
      worked |= endpoint_.platform.service->run_one(now_);
      worked |= endpoint_.progress();
      worked |= with_batches && fabric_.step();
      worked |= endpoint_.transports.scheduler.has_ready_tasks();
    }
  }

  Input in_;
  const Role role_;
  PeerPtr peer_;
  std::string inbound_;
  size_t read_ = 0, write_space_ = 1 * MiB, bytes_left_ = 2 * MiB;
  int direct_copy_failure_ = 0;
  Time now_ = Time() + 1s;
  Random random_{0};
  Fabric fabric_{random_};
  std::map<uint64_t, std::pair<TransferPtr, std::shared_ptr<Value>>> open_;
  std::map<uint64_t, std::shared_ptr<Value>> published_;
  TestEndpoint endpoint_;
};

inline void fuzz_frames(Input in) { Script(in).run(); }

}  // namespace tx::test
