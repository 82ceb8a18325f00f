#include "protocol/framer.h"

#include <algorithm>
#include <array>

namespace tx {
namespace {

constexpr size_t kReadQuota = 1 * MiB;
constexpr size_t kFrameQuota = 256;
// A link frees a buffer that has grown beyond these sizes, so that other links can use the memory.
constexpr size_t kBusyCapacity = 512 * KiB, kIdleCapacity = 16 * KiB;
constexpr size_t kMaxPieces = 512;  // within IOV_MAX
// Control frames answer the peer's, so only a peer that writes and never reads comes near this.
constexpr size_t kMaxControlBacklog = 128 * MiB;

std::array<std::byte, 16 * KiB> zeros;  // pads a frame whose source was abandoned

iovec rest_of(void* data, size_t size, size_t done) {
  return {static_cast<std::byte*>(data) + done, size - done};
}

}  // namespace

bool Framer::read(Handler& handler) {
  size_t total = 0;
  for (size_t frames = 0; total < kReadQuota && frames < kFrameQuota;) {
    size_t got = read_some();
    if (got == 0) break;
    total += got;
    bytes_read_ += got;
    in_done_ += got;
    if (in_done_ < sizeof in_) continue;
    if (in_done_ == sizeof in_) on_header(handler);
    if (in_done_ == sizeof in_ + in_.size) {
      in_done_ = 0;
      ++frames;
      sink_.reset();
      handler.handle(in_, body_);
      if (body_.capacity() > kBusyCapacity) std::string().swap(body_);
    }
  }
  if (total > 0 && in_done_ > sizeof in_ && in_.type == FrameType::kHead) {
    handler.on_partial_head(in_, std::string_view(body_).substr(0, in_done_ - sizeof in_));
  }
  return total > 0;
}

void Framer::on_header(Handler& handler) {
  require(in_.type <= kLastFrameType && in_.size <= kMaxBody, "a frame is unknown or too long");
  if (in_.type != FrameType::kData) return body_.resize(in_.size);
  RegionStreamPtr stream = handler.sink(in_);
  if (!stream) return;
  require(in_.size <= stream->remaining() && in_.offset <= stream->size() - in_.size,
          "more data than was pulled");
  sink_.emplace(Cursor::Role::kSink, std::move(stream), in_.offset, in_.size);
}

size_t Framer::read_some() {
  auto read_one = [&](iovec piece) { return channel_->read({&piece, 1}); };
  if (in_done_ < sizeof in_) return read_one(rest_of(&in_, sizeof in_, in_done_));
  size_t done = in_done_ - sizeof in_, left = in_.size - done;
  if (in_.type != FrameType::kData) return read_one(rest_of(body_.data(), in_.size, done));

  std::array<iovec, kMaxPieces> pieces;
  size_t count = sink_ ? sink_->peek(pieces) : 0;
  if (count == 0) {
    body_.resize(std::min(left, 64 * KiB));
    pieces[count++] = {body_.data(), body_.size()};
  }
  size_t got = channel_->read({pieces.data(), count});
  if (sink_) sink_->advance(got);
  return got;
}

void Framer::post(FrameType type, uint64_t id, uint64_t arg, std::string_view body) {
  note_output();
  do {
    std::string_view fragment = body.substr(0, kMaxBody);
    body.remove_prefix(fragment.size());
    Writer(control_).put(
        Frame{type, body.empty() ? uint16_t(0) : kMore, uint32_t(fragment.size()), id, arg});
    control_ += fragment;
  } while (!body.empty());
}

void Framer::start(const Frame& frame, RegionStreamPtr source) {
  out_ = frame;
  out_done_ = 0;
  source_.emplace(Cursor::Role::kSource, std::move(source), frame.offset, frame.size);
}

size_t Framer::write_now(const Frame& frame, std::string_view body) {
  if (has_output()) return 0;
  iovec pieces[] = {{const_cast<Frame*>(&frame), sizeof frame},
                    {const_cast<char*>(body.data()), body.size()}};
  const size_t written = channel_->write(pieces);
  if (written == sizeof frame + body.size()) bytes_written_ += written;  // or else skip() counts it
  return written;
}

void Framer::skip(size_t written) {
  size_t header_left = sizeof out_ - std::min(out_done_, sizeof out_);
  source_->advance(written - std::min(written, header_left));
  out_done_ += written;
  bytes_written_ += written;
}

bool Framer::flush() {
  require(control_.size() < kMaxControlBacklog, "requests whose answers it never reads");
  if (source_ && !flush_frame()) return false;
  while (control_done_ < control_.size()) {
    iovec piece = rest_of(control_.data(), control_.size(), control_done_);
    size_t written = channel_->write({&piece, 1});
    if (written == 0) return false;
    control_done_ += written;
    bytes_written_ += written;
  }
  control_.clear();
  control_done_ = 0;
  return true;
}

size_t Framer::undelivered() const {
  const uint64_t in_channel = channel_->undelivered();
  const uint64_t delivered = bytes_written_ - std::min(in_channel, bytes_written_);
  return required_up_to_ - std::min(delivered, required_up_to_);
}

void Framer::trim() {
  if (in_done_ == 0 && body_.capacity() > kIdleCapacity) std::string().swap(body_);
  if (control_.empty() && control_.capacity() > kIdleCapacity) std::string().swap(control_);
  channel_->trim();
}

bool Framer::flush_frame() {
  for (size_t end = sizeof out_ + out_.size; out_done_ < end;) {
    std::array<iovec, kMaxPieces> pieces;
    size_t count = 0, header_left = 0;
    if (out_done_ < sizeof out_) {
      pieces[count++] = rest_of(&out_, sizeof out_, out_done_);
      header_left = pieces[0].iov_len;
    }
    size_t left = end - out_done_ - header_left;
    count += source_->peek(std::span(pieces).subspan(count));
    if (source_->abandoned()) pieces[count++] = {zeros.data(), std::min(left, zeros.size())};

    const bool zero_copy = (out_.flags & kZeroCopy) && source_->in_place();
    size_t written = zero_copy ? channel_->write_zero_copy({pieces.data(), count}, header_left > 0)
                               : channel_->write({pieces.data(), count});
    if (written == 0) return false;
    skip(written);
  }
  source_.reset();
  return true;
}

}  // namespace tx
