#include "transport/tcp/transport.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <system_error>
#include <vector>

#include "base/bytes.h"
#include "transport/common/splicer.h"

namespace tx {
namespace {

// Each read also asks for this much of what follows, so that small frames cost one system call.
constexpr size_t kReadAhead = 32 * KiB;
// After a large read: enough for the next header, but little else, since it is copied twice.
constexpr size_t kReadAheadInBulk = 256;

// If the pieces are smaller than this on average, referencing their pages costs more than copying.
constexpr size_t kSmallestZeroCopyPiece = 16 * KiB;

size_t total(std::span<const iovec> pieces) {
  size_t size = 0;
  for (const iovec& piece : pieces) size += piece.iov_len;
  return size;
}

class TcpChannel final : public Channel {
 public:
  TcpChannel(Fd socket, PartitionDetector::Options detection)
      : socket_(std::move(socket)), partition_detector_(socket_, std::move(detection)) {}

  size_t read(std::span<const iovec> pieces) override {
    if (!ahead_.empty()) return read_from_ahead(pieces);
    if (!readable_) return 0;

    pieces_.assign(pieces.begin(), pieces.end());
    const size_t wanted = total(pieces);
    const size_t extra = wanted < kReadAhead ? kReadAhead : kReadAheadInBulk;
    pieces_.push_back({buffer_.data(), extra});
    msghdr message{};
    message.msg_iov = pieces_.data();
    message.msg_iovlen = pieces_.size();
    ssize_t result = recvmsg(socket_.get(), &message, 0);
    if (result < 0 && errno == EAGAIN && partitioned_) throw partitioned();
    if (result < 0 && errno == EAGAIN) return readable_ = false;
    if (result < 0) throw broken();
    if (result == 0)
      throw Error(ErrorCode::kPeerLost, "its process ended or dropped the connection");

    partition_detector_.note_peer_alive();
    size_t got = result;
    // A short read has emptied the socket, so more data will raise another epoll event. A hang-up
    // that has already been reported will not, so in that case keep reading.
    if (got < wanted + extra) readable_ = hung_up_;
    if (got > wanted) ahead_ = {buffer_.data(), got - wanted};
    return std::min(got, wanted);
  }

  size_t write(std::span<const iovec> pieces) override {
    if (!writable_) return 0;
    return handle_send_result(splicer_.loaded() ? splicer_.send(socket_, total(pieces))
                                                : send(pieces, 0));
  }

  size_t write_zero_copy(std::span<const iovec> pieces, bool header) override {
    if (!writable_) return 0;
    if (total(pieces) < kSmallestZeroCopyPiece * pieces.size()) return write(pieces);
    if (header) return handle_send_result(send(pieces.first(1), pieces.size() > 1 ? MSG_MORE : 0));
    if (!splicer_.loaded()) splicer_.load(pieces);
    return write(pieces);
  }

  void notify(bool hung_up) override {
    readable_ = writable_ = true;
    hung_up_ |= hung_up;
  }

  bool prepare_to_sleep(bool wants_to_write) override {
    return !readable_ && ahead_.empty() && !(wants_to_write && writable_);
  }

  size_t undelivered() const override {
    int unacknowledged = 0;
    ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
    return unacknowledged;
  }

  void trim() override {
    splicer_.trim();
    if (partition_detector_.expired()) partitioned_ = hung_up_ = readable_ = true;
  }

 private:
  static Error broken(int code = errno) {
    return Error(ErrorCode::kPeerLost, "the connection broke (",
                 std::generic_category().message(code), ")");
  }

  ssize_t send(std::span<const iovec> pieces, int flags) {
    msghdr message{};
    message.msg_iov = const_cast<iovec*>(pieces.data());
    message.msg_iovlen = pieces.size();
    return sendmsg(socket_.get(), &message, flags | MSG_NOSIGNAL);
  }

  size_t handle_send_result(ssize_t sent) {
    // A full socket gains space only when the peer's host acknowledges data.
    if (std::exchange(full_, sent < 0) && sent > 0) partition_detector_.note_peer_alive();
    if (sent >= 0) return sent;
    if (errno == EPIPE || errno == ECONNRESET) {
      notify(true);  // read() reports it, after whatever the peer had still sent
    } else if (errno != EAGAIN) {
      throw broken();
    }
    return writable_ = false;
  }

  size_t read_from_ahead(std::span<const iovec> pieces) {
    size_t before = ahead_.size();
    for (const iovec& piece : pieces) {
      size_t size = std::min(piece.iov_len, ahead_.size());
      std::memcpy(piece.iov_base, ahead_.data(), size);
      ahead_ = ahead_.subspan(size);
    }
    return before - ahead_.size();
  }

  Fd socket_;
  PartitionDetector partition_detector_;
  Splicer splicer_;
  bool readable_ = true;
  bool writable_ = true;
  bool full_ = false;
  bool hung_up_ = false;
  bool partitioned_ = false;
  std::vector<iovec> pieces_;
  std::span<std::byte> ahead_;  // the unread part of buffer_
  std::array<std::byte, kReadAhead> buffer_;
};

}  // namespace

std::unique_ptr<Channel> open_tcp(Fd socket, PartitionDetector::Options detection) {
  return std::make_unique<TcpChannel>(std::move(socket), std::move(detection));
}

}  // namespace tx
