// One direction between two NCCL ranks, over a Unix socket that never blocks.
//
// The receiver announces the size of each receive that its stream has reached. The sender checks
// that against its next send, and answers with the bytes. A dead peer causes no error.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <utility>

#include "memory.h"

namespace stand_in {

class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket& operator=(Socket&& other) {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket() { close(descriptor_); }

  int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

  // These move as many bytes as they can from offset `done` on, and return true when all have
  // moved.
  bool write(const void* bytes, size_t size, size_t& done) {
    return move(::send, static_cast<const char*>(bytes), size, done);
  }
  bool read(void* bytes, size_t size, size_t& done) {
    return move(::recv, static_cast<char*>(bytes), size, done);
  }

 private:
  bool move(auto transfer, auto bytes, size_t size, size_t& done) {
    while (done < size) {
      const ssize_t count = transfer(descriptor_, bytes + done, size - done, MSG_NOSIGNAL);
      if (count <= 0) return false;
      done += count;
    }
    return true;
  }

  int descriptor_;
};

// The sends, or the receives, of one group.
class Batch {
 public:
  void add(CUdeviceptr start, size_t size) {
    starts_.push_back(start);
    sizes_.push_back(size);
  }

  // These make as much progress as they can, and return true when the batch has finished.
  bool send(Socket& socket) {
    for (; next_ < sizes_.size(); ++next_, announced_ = moved_ = 0) {
      if (!socket.read(&wanted_, sizeof wanted_, announced_)) return false;
      require(wanted_ == sizes_[next_], CUDA_ERROR_INVALID_VALUE,
              "a send and its receive differ in size");
      if (wanted_ && !socket.write(bytes(), wanted_, moved_)) return false;
    }
    return true;
  }

  bool receive(Socket& socket) {
    const bool announced = socket.write(sizes_.data(), sizes_.size() * sizeof(size_t), announced_);
    for (; next_ < sizes_.size(); ++next_, moved_ = 0) {
      if (sizes_[next_] && !socket.read(bytes(), sizes_[next_], moved_)) return false;
    }
    return announced;
  }

 private:
  std::byte* bytes() const { return device_bytes(starts_[next_], sizes_[next_]); }

  std::vector<CUdeviceptr> starts_;
  std::vector<size_t> sizes_;
  size_t next_ = 0, wanted_ = 0;
  size_t announced_ = 0, moved_ = 0;  // in bytes
};

}  // namespace stand_in
