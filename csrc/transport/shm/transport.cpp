#include "transport/shm/transport.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/bytes.h"
#include "base/preflight.h"
#include "base/request.h"
#include "transport/common/socket.h"

namespace tx {
namespace {

constexpr size_t kCapacity = 1 * MiB;
// Each side publishes its position after this many bytes, so that during a long write the reader
// copies out while the writer is still copying in.
constexpr size_t kPublishInterval = 64 * KiB;
constexpr size_t kControlSize = 64 * KiB;  // a whole page on every architecture
constexpr size_t kMappedSize = kControlSize + 2 * kCapacity;
constexpr size_t kMostDescriptors = 64;  // that wait to be taken

// One ring's shared state. Positions count all bytes since the ring was created. A side that is
// about to sleep sets its flag and then loads the other side's position. The other side stores its
// position and then loads the flag. All four steps are sequentially consistent, so at least one
// side sees the other's store, and no wake-up is lost.
struct Control {
  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> consumed;
  alignas(128) std::atomic<uint32_t> reader_asleep;
  std::atomic<uint32_t> writer_asleep;
};

struct Unmap {
  void operator()(std::byte* data) const { munmap(data, kMappedSize); }
};

struct Ring {
  Control* control;
  std::byte* data;
  uint64_t position = 0;  // this side's position
  uint64_t limit = 0;     // how far `position` may go, as of the last load of the peer's position
};

class RingChannel final : public Channel {
 public:
  RingChannel(Fd socket, std::byte* memory, bool dialer, std::unique_ptr<const Secret> probe_word)
      : socket_(std::move(socket)),
        memory_(memory),
        in_(ring(dialer)),
        out_(ring(!dialer)),
        probe_word_(std::move(probe_word)) {}

  size_t read(std::span<const iovec> pieces) override {
    if (in_.position == in_.limit && !refresh_input()) {
      if (hung_up_)
        throw Error(ErrorCode::kPeerLost, "its process ended or dropped the connection");
      return 0;
    }
    return move(
        in_, pieces, in_.control->consumed, in_.control->writer_asleep,
        [](std::byte* ring, void* buffer, size_t size) { std::memcpy(buffer, ring, size); });
  }

  size_t write(std::span<const iovec> pieces) override {
    if (hung_up_ || (out_.limit - out_.position < kCapacity / 2 && !refresh_output())) return 0;
    return move(
        out_, pieces, out_.control->written, out_.control->reader_asleep,
        [](std::byte* ring, void* buffer, size_t size) { std::memcpy(ring, buffer, size); });
  }

  void send_descriptor(int descriptor) override { send_short(socket_, "d", descriptor); }

  std::vector<Fd> take_descriptors() override {
    drain_socket();
    return std::exchange(descriptors_, {});
  }

  void notify(bool hung_up) override {
    hung_up_ |= hung_up;
    drain_socket();
  }

  bool prepare_to_sleep(bool wants_to_write) override {
    in_.control->reader_asleep = 1;
    if (wants_to_write) out_.control->writer_asleep = 1;
    return !hung_up_ && in_.control->written == in_.position &&
           !(wants_to_write && refresh_output());
  }

  size_t undelivered() const override { return 0; }

  void trim() override {
    bool quiet = std::exchange(last_seen_, out_.position) == out_.position;
    if (quiet && out_.position - trimmed_at_ > kPublishInterval &&
        out_.control->consumed == out_.position) {
      madvise(out_.data, kCapacity, MADV_REMOVE);
      trimmed_at_ = out_.position;
    }
  }

 private:
  Ring ring(size_t which) const {
    return {reinterpret_cast<Control*>(memory_.get()) + which,
            memory_.get() + kControlSize + which * kCapacity};
  }

  // Reads the doorbells. A read also ends at each descriptor.
  void drain_socket() {
    for (size_t reads = 0; reads < kMostDescriptors; ++reads) {
      char doorbells[64];
      bool had_descriptor = true;  // even if there is no room for it
      error_of([&] {
        Fd passed;
        receive_short(socket_, doorbells, sizeof doorbells, passed);
        had_descriptor = bool(passed);
        if (passed && descriptors_.size() < kMostDescriptors)
          descriptors_.push_back(std::move(passed));
      });
      if (!had_descriptor) return;
    }
  }

  bool refresh_input() {
    // Loading the position and loading the bytes usually both miss the cache, so overlap the two.
    __builtin_prefetch(in_.data + in_.position % kCapacity);
    in_.limit = in_.control->written;
    require(in_.limit - in_.position <= kCapacity, "a ring position is out of range");
    return in_.limit != in_.position;
  }

  bool refresh_output() {
    out_.limit = out_.control->consumed + kCapacity;
    require(out_.limit - out_.position <= kCapacity, "a ring position is out of range");
    return out_.limit != out_.position;
  }

  template <class Copy>
  size_t move(Ring& ring, std::span<const iovec> pieces, std::atomic<uint64_t>& position,
              std::atomic<uint32_t>& peer_asleep, Copy copy) {
    const uint64_t start = ring.position;
    uint64_t published = start;
    auto publish = [&] {
      position = published = ring.position;
      if (peer_asleep && peer_asleep.exchange(0)) send(socket_.get(), "", 1, MSG_NOSIGNAL);
    };
    for (const iovec& piece : pieces) {
      for (size_t done = 0; done < piece.iov_len && ring.position != ring.limit;) {
        size_t at = ring.position % kCapacity;
        size_t size = std::min({piece.iov_len - done, size_t(ring.limit - ring.position),
                                kCapacity - at, kPublishInterval});
        copy(ring.data + at, static_cast<std::byte*>(piece.iov_base) + done, size);
        done += size;
        ring.position += size;
        if (ring.position - published >= kPublishInterval) publish();
      }
    }
    if (ring.position != published) publish();
    return ring.position - start;
  }

  Fd socket_;
  std::unique_ptr<std::byte, Unmap> memory_;
  Ring in_, out_;
  const std::unique_ptr<const Secret> probe_word_;
  std::vector<Fd> descriptors_;
  bool hung_up_ = false;
  uint64_t last_seen_ = 0;   // the output position at the last trim()
  uint64_t trimmed_at_ = 0;  // the output position when trim() last freed the ring's pages
};

}  // namespace

Fd create_shm_memory() {
  require_memory("map shared memory", kMappedSize);  // while the dialer can still be refused
  Fd memory([] { return memfd_create("tensorxfer-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!memory || ftruncate(memory.get(), kMappedSize) || !seal_size(memory.get())) {
    throw os_error("create shared memory");
  }
  return memory;
}

std::unique_ptr<Channel> open_shm(Fd socket, const Fd& memory, bool dialer,
                                  std::unique_ptr<const Secret> probe_word) {
  struct stat status;
  require(is_size_sealed(memory) && fstat(memory.get(), &status) == 0 &&
              size_t(status.st_size) == kMappedSize,
          "its shared memory is not a sealed ring");
  void* data = mmap(nullptr, kMappedSize, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (data == MAP_FAILED) throw os_error("map shared memory");
  madvise(data, kMappedSize, MADV_DONTFORK);
  return std::make_unique<RingChannel>(std::move(socket), static_cast<std::byte*>(data), dialer,
                                       std::move(probe_word));
}

}  // namespace tx
