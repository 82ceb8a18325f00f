// Reads and writes frames on a Channel. A frame may stop at any byte, and is resumed from there.
// Used under the engine's lock.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "memory/cursor.h"
#include "protocol/wire.h"
#include "transport/channel.h"

namespace tx {

class Framer {
 public:
  class Handler {
   public:
    // Returns the stream that a Data frame's bytes belong to, or null to discard them. The handler
    // can take it away in the middle of the frame, by abandoning it.
    virtual RegionStreamPtr sink(const Frame& frame) = 0;
    // Handles a whole frame. A Data frame has no `body`. The handler may move the body away.
    virtual void handle(const Frame& frame, std::string& body) = 0;
    // More of a Head frame has arrived, but not all of it. This is its body so far.
    virtual void on_partial_head(const Frame& frame, std::string_view body) = 0;

   protected:
    ~Handler() = default;
  };

  explicit Framer(std::unique_ptr<Channel> channel) : channel_(std::move(channel)) {}
  Channel& channel() const { return *channel_; }

  // Reads a bounded amount, so that one peer cannot starve the others. False if there was nothing.
  bool read(Handler& handler);

  // Queues a control frame. It goes ahead of every frame that has not been started.
  void post(FrameType type, uint64_t id = 0, uint64_t arg = 0, std::string_view body = {});
  // Starts a frame whose body is the range of `source` at the frame's `offset`. If the source is
  // abandoned, the rest of the frame is zeros.
  void start(const Frame& frame, RegionStreamPtr source);
  // If no other frame is waiting, writes as much of this one as the channel takes, and returns that
  // size. After a partial write, call start() with the same frame, and skip() that size.
  size_t write_now(const Frame& frame, std::string_view body);
  void skip(size_t written);
  // Writes what the channel takes. Returns true if nothing is left.
  bool flush();
  // Called about once a second, to give back memory that is not in use.
  void trim();

  // Set while the link is idle and not polled. It is called once, when there is something to write.
  std::function<void()> on_output;
  void note_output() {
    if (on_output) std::exchange(on_output, nullptr)();
  }

  bool in_frame() const { return source_.has_value(); }
  bool is_reading_a_frame() const { return in_done_ > 0; }
  bool has_output() const { return source_ || !control_.empty(); }
  size_t unwritten() const {
    return control_.size() - control_done_ + (source_ ? sizeof out_ + out_.size - out_done_ : 0);
  }
  // Closing waits for undelivered(): the bytes ahead of the last require_delivery() that would be
  // lost if this process ended now. Only a message, or its Ack, requires delivery. Other frames may
  // be posted at any moment of closing, and mean nothing to a peer whose link has ended.
  void require_delivery() { required_up_to_ = bytes_written_ + unwritten(); }
  size_t undelivered() const;
  uint64_t bytes_written() const { return bytes_written_; }
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  void on_header(Handler& handler);
  size_t read_some();
  bool flush_frame();

  std::unique_ptr<Channel> channel_;

  Frame in_{};
  size_t in_done_ = 0;  // counts the header too, as out_done_ does
  std::string body_;
  std::optional<Cursor> sink_;
  uint64_t bytes_read_ = 0;

  Frame out_{};
  size_t out_done_ = 0;
  std::optional<Cursor> source_;
  std::string control_;
  size_t control_done_ = 0;
  uint64_t bytes_written_ = 0;
  uint64_t required_up_to_ = 0;
};

}  // namespace tx
