// Implements upload() of protocol/receiver_tasks.h: copies tensors from this process's host memory
// to GPUs.
//
// It runs a ChunkReader over a connection whose reads are local copies, and so reuses the staging
// through pinned bounce buffers that remote reads have.
//
// No I/O, clock or thread. Used under the engine's lock.
#include "base/job_request.h"
#include "memory/local_copy.h"
#include "protocol/chunk_reader.h"
#include "protocol/receiver_tasks.h"

namespace tx {
namespace {

// Reads this process's own host memory.
class LocalConnection final : public Connection {
 public:
  LocalConnection() {
    mode = Mode::kRead;
    gpu_access = Access::kNone;
  }

  RequestPtr read(std::vector<Read> reads) override {
    std::vector<Placement> copies;
    for (const Read& read : reads) {
      copies.push_back({Region({reinterpret_cast<void*>(read.from), read.size}),
                        {{Region({reinterpret_cast<void*>(read.to), read.size}), {}}}});
    }
    return std::make_shared<JobRequest>(std::make_shared<LocalCopy>(std::move(copies)));
  }
};

class Upload final : public StoppableTask {
 public:
  Upload(Transports& transports, Uploads uploads, OnRead on_read)
      : transports_(transports), uploads_(std::move(uploads)), on_read_(std::move(on_read)) {
    end_->running = transports.start({std::string(kOverLink)});
    end_->connection.adopt(std::make_unique<LocalConnection>());
  }

  void stop() override {
    stopped_ = true;
    if (reader_) reader_->stop();
    transports_.scheduler.wake(*this);
  }

 private:
  void advance() override {
    if (!on_read_) return;
    std::optional<Error> error;
    if (!reader_ && !stopped_) {
      if (!end_->running->has_started_or_failed(*this)) return;
      error = error_of([&] { start(); });
      if (error) reader_.reset();
    }
    if (reader_ && !reader_->advance()) return;
    if (reader_ && reader_->failure()) error = reader_->failure()->error;
    if (!error && !std::ranges::all_of(uploads_.to, &Region::intact)) error = into_moved();
    reader_.reset();
    std::exchange(on_read_, nullptr)({.error = std::move(error)});
  }

  void start() {
    if (const auto& why = end_->running->failure()) throw Error(ErrorCode::kLimitExceeded, *why);
    std::vector<const Region*> destinations;
    std::vector<RemotePieces> sources;
    for (size_t i = 0; i < uploads_.to.size(); ++i) {
      const View& from = uploads_.from[i].view;
      destinations.push_back(&uploads_.to[i]);
      sources.push_back({{0, reinterpret_cast<uintptr_t>(from.data), from.size}, nullptr});
    }
    reader_.emplace(*this, transports_, nullptr, end_, std::move(destinations), 0);
    reader_->add(std::move(sources));
  }

  Transports& transports_;
  const Uploads uploads_;
  OnRead on_read_;
  const ReaderEndPtr end_ = std::make_shared<ReaderEnd>();
  std::optional<ChunkReader> reader_;
  bool stopped_ = false;
};

}  // namespace

StoppableTaskPtr upload(Transports& transports, Uploads uploads, OnRead on_read) {
  auto task = std::make_shared<Upload>(transports, std::move(uploads), std::move(on_read));
  transports.scheduler.wake(*task);
  return task;
}

}  // namespace tx
