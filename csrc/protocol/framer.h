// Frames over a Channel, resuming wherever the channel stopped. Used under the engine's lock.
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
    // Where the next `size` bytes of a Data frame go, or null to discard them. It is asked again
    // for every read, so a destination can be taken away in the middle of a frame.
    virtual Cursor* sink(const Frame& frame, size_t size) = 0;
    // A frame has ended; unless it is Data, this is its body. The handler may move the body away.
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
  // Starts a frame whose body comes from `source`, which must stay alive while in_frame().
  // If the source is abandoned, the rest of the frame is zeros.
  void start(const Frame& frame, Cursor& source);
  // Writes as much of a frame as it can, if nothing is ahead of it, and returns how much. If that
  // is only a part, start() the same frame and skip() that much.
  size_t write_now(const Frame& frame, std::string_view body);
  void skip(size_t written);
  // Writes what it can. True if nothing is left.
  bool flush();
  // Called about once a second, to give back memory that is not in use.
  void trim();

  // Set while nobody polls this link. It is called, once, when there is something to write.
  std::function<void()> on_output;
  void note_output() {
    if (on_output) std::exchange(on_output, nullptr)();
  }

  bool in_frame() const { return source_; }
  bool has_output() const { return source_ || !control_.empty(); }
  size_t unwritten() const {
    return control_.size() - control_done_ + (source_ ? sizeof out_ + out_.size - out_done_ : 0);
  }
  uint64_t bytes_written() const { return bytes_written_; }

 private:
  size_t read_some(Handler& handler);
  bool flush_frame();

  std::unique_ptr<Channel> channel_;

  Frame in_{};
  size_t in_done_ = 0;  // counts the header too, as out_done_ does
  std::string body_;

  Frame out_{};
  size_t out_done_ = 0;
  Cursor* source_ = nullptr;
  std::string control_;
  size_t control_done_ = 0;
  uint64_t bytes_written_ = 0;
};

}  // namespace tx
