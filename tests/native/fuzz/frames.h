// The target that plays a peer which is past the handshake, against a real Link, Inbox and Sender.
//
// The input is a script. Capitals are the peer's moves, and small letters those of the application,
// the copier and the transport, since what a frame does depends on what is waiting for it. Each
// transfer's memory is freed as it and its leases end, so a later touch is a use after free.
// However the script goes, closing must end every transfer and leave nothing behind.
#pragma once

#include "fuzz/parsers.h"

namespace tx::test {

class Script {
 public:
  enum class Role { kMember, kOwner, kReader };  // the peer's

  explicit Script(Input in)
      : in_(in),
        role_(Role(in_.number() % 3)),
        rig_(1, in_.number() % 2 ? 0 : 1 * MiB, fabric_,
             {{"fake", "shm", "tcp"}, {}, {}, true, ""}) {
    // The pattern of a trial is all of this letter too, so trials pass.
    fabric_.scripted_peer = [this](void* to, size_t size) {
      return afford(size) && std::memset(to, 'S', size);
    };
    rig_.set_time(now_);
    on_direct_copy = [this](pid_t, const iovec& to, const iovec&) { return copy_directly(to); };
    const uint64_t bits = in_.number();
    Fabric::Traits& traits = fabric_.routes["fake"];
    traits.mode = Connection::Mode((1 + bits / 8) % 5);
    traits.host = traits.mode == Connection::Mode::kRead ? Access::kDirect : Access::kRegistered;
    traits.chunk_size = bits & 64 ? 16 * KiB : SIZE_MAX;
    const auto role = role_ == Role::kOwner ? Peer::Role::kOwner : Peer::Role::kMember;
    if (role_ != Role::kReader) peer_ = std::make_shared<Peer>(role, kDialer);
    rig_.connect(1, peer_, 1, {Route(bits & 1), bool(bits & 2), bool(bits & 4)},
                 std::make_unique<Line>(*this));
  }

  void run() {
    while (!in_.empty() && !rig_.links.empty()) {
      move(in_.byte());
      poll();
    }
    rig_.hang_up();
    const Time start = now_;
    while (rig_.receiver.copying() || !rig_.transports.stopped()) {
      check(now_ < start + 1h, "the transports never stop");
      rig_.set_time(now_ += 1s);
      rig_.copier.work();
      rig_.receiver.poll();
      run_transports(true);
    }
    free_ended();
    run_transports(true);
    fabric_.check_empty();
    rig_.check_empty();
  }

 private:
  struct Line final : MemoryChannel {
    explicit Line(Script& script) : script(script) {}

    size_t read(std::span<const iovec> pieces) override {
      const size_t size = script.inbound_.copy(static_cast<char*>(pieces[0].iov_base),
                                               pieces[0].iov_len, script.read_);
      script.read_ += size;
      return size;
    }

    size_t write(std::span<const iovec> pieces) override {
      size_t written = 0;
      for (const iovec& piece : pieces) {
        const size_t size = std::min(piece.iov_len, script.room_);
        scratch.assign(static_cast<const char*>(piece.iov_base), size);
        script.room_ -= size;
        written += size;
      }
      return written;
    }

    Script& script;
    std::string scratch;
  };

  void move(char letter) {
    if (letter == 'R') {  // raw bytes
      inbound_ += in_.string();
    } else if (letter == 'F' || letter == 'E') {  // any frame, or one that is empty
      const Frame frame = header(FrameType(in_.number()));
      arrive(frame, letter == 'F' ? in_.string() : "");
    } else if (letter == 'H') {  // a well-formed head
      const Frame frame = header(FrameType::kHead);
      const std::string tag(1, in_.byte());
      arrive(frame, head_of(in_.value().payload, tag, true));
    } else if (letter == 'D') {  // data, of 2^N bytes
      const Frame frame = header(FrameType::kData);
      const size_t size = size_t(1) << in_.number() % 19;
      if (afford(size)) arrive(frame, std::string(size, 'D'));
    } else if (letter == 'G') {  // a fetch, with a true proof
      const Frame frame = header(FrameType::kFetch);
      const Secret proof = derive(rig_.publications.key_of(frame.arg), bytes_of(Secret{}));
      arrive(frame, std::string(bytes_of(proof)) + request_of(in_.value()));
    } else if (letter == 'W') {  // a frame whose body is 64-bit numbers
      const Frame frame = header(FrameType(in_.number()));
      std::string body;
      for (size_t count = in_.number() % 16; count > 0; --count) body += bytes_of(in_.number());
      arrive(frame, body);
    } else if (letter == 'w') {  // room for this many bytes, and then none
      room_ = std::min(in_.number(), 1 * MiB);
    } else if (letter == 'a') {  // room for all
      room_ = 1 * MiB;
    } else if (letter == 'j') {
      rig_.copier.work();
    } else if (letter == 'e') {
      direct_copy_failure_ = in_.number() % 2 ? EPERM : EFAULT;
    } else if (letter == 'b') {  // one piece of a batch moves
      fabric_.step();
    } else if (letter == 'B') {  // all that can move does
      run_transports(true);
    } else if (letter == 'k') {  // the transport starts to fail, or stops
      fabric_.failure_odds = !fabric_.failure_odds;
    } else if (letter == 't') {
      rig_.set_time(now_ += 4s);
    } else if (!rig_.closing) {
      call(letter);
    }
  }

  void call(char letter) {
    const bool member = role_ == Role::kMember;
    if (member && (letter == 's' || letter == 'r' || letter == 'n')) {
      const std::string tag(1, in_.byte());
      const auto value = next_value();
      if (letter == 's' && value->payload.manifest.nodes.empty()) return;
      hold(letter == 's' ? rig_.send(peer_, tag, value->payload)
                         : rig_.receive(letter == 'n' ? peer_ : nullptr, tag, value->payload),
           value);
    } else if (letter == 'f' && role_ == Role::kOwner) {
      const auto into = next_value();
      hold(rig_.fetch(peer_, {}, into->payload), into);
    } else if (letter == 'p') {
      const auto value = next_value();
      if (value->payload.manifest.nodes.empty()) return;
      published_.emplace(rig_.publish(value->payload).publication, value);
    } else if (letter == 'u') {
      const uint64_t publication = in_.number();
      rig_.release(publication);
      published_.erase(publication);
    } else if (letter == 'c' || letter == 'o') {
      const auto found = open_.find(in_.number());
      if (found == open_.end()) return;
      rig_.cancel(found->second.first, letter == 'c' ? ErrorCode::kCancelled : ErrorCode::kTimeout);
    } else if (letter == 'x') {
      rig_.begin_closing();
    }
  }

  std::shared_ptr<Value> next_value() {
    auto value = std::make_shared<Value>(in_.value());
    value->payload.keep_alive = value;
    return value;
  }

  Frame header(FrameType type) {
    return {type, uint16_t(in_.number()), 0, in_.number(), in_.number()};
  }

  void arrive(Frame frame, std::string_view body) {
    frame.size = body.size();
    inbound_.append(bytes_of(frame)).append(body);
  }

  void hold(const TransferPtr& transfer, std::shared_ptr<Value> value) {
    open_.try_emplace(transfer->id, transfer, std::move(value));
  }

  void poll() {
    free_ended();
    if (rig_.links.empty()) return;
    Link& link = *rig_.links.at(1);
    try {
      while (link.read()) free_ended();
      rig_.receiver.poll();
      run_transports(false);
      if (link.sender.has_output()) link.write();
    } catch (const Error& error) {
      rig_.drop(link, error);
    }
    free_ended();
  }

  void free_ended() {
    for (uint64_t id : std::exchange(rig_.transfers.unclaimed, {})) {
      const auto ended = open_.extract(id);
      check(bool(ended), "a transfer ends twice");
      if (const auto& message = ended.mapped().first->match) check_result(*message);
    }
  }

  // A head may claim any size, and memory is only used once it is written.
  bool afford(uint64_t size) {
    if (size > bytes_left_) return false;
    bytes_left_ -= size;
    return true;
  }

  int copy_directly(const iovec& to) {
    if (direct_copy_failure_) return std::exchange(direct_copy_failure_, 0);
    if (!afford(to.iov_len)) return EFAULT;
    std::memset(to.iov_base, 'C', to.iov_len);
    return 0;
  }

  // Runs the tasks, the slow calls and the polls until they all wait.
  void run_transports(bool with_batches) {
    for (bool worked = true; worked;) {
      worked = rig_.transports.run();
      free_ended();
      worked |= rig_.platform.service->run_one(now_);
      worked |= rig_.progress();
      worked |= with_batches && fabric_.step();
      worked |= rig_.transports.scheduler.has_ready_tasks();
    }
  }

  Input in_;
  const Role role_;
  PeerPtr peer_;
  std::string inbound_;
  size_t read_ = 0, room_ = 1 * MiB, bytes_left_ = 2 * MiB;
  int direct_copy_failure_ = 0;
  Time now_ = Time() + 1s;
  Dice dice_{0};
  Fabric fabric_{dice_};
  std::map<uint64_t, std::pair<TransferPtr, std::shared_ptr<Value>>> open_;
  std::map<uint64_t, std::shared_ptr<Value>> published_;
  Rig rig_;
};

inline void fuzz_frames(Input in) { Script(in).run(); }

}  // namespace tx::test
