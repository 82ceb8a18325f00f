#include "memory/segment.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <set>

#include "base/secret.h"

namespace tx::shared {
namespace {

constexpr int kSegmentSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

// Every segment of the process. The lock also covers their `held_` and their descriptors.
struct Segments {
  std::mutex mutex;
  std::set<Segment*> all;
};

// Never destroyed: tensors may be freed at any point of the process's exit.
Segments& segments = *std::make_unique<Segments>().release();

Error exhausted(std::string_view action) {
  return Error(ErrorCode::kLimitExceeded, os_error(action).what());
}

// Unlike dup(), this makes a new open file description.
int reopen(int file) {
  char path[32];
  std::snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  return ::open(path, O_RDONLY | O_CLOEXEC);
}

struct flock lock_on(Range block, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = block.offset;
  lock.l_len = block.size;
  return lock;
}

bool set_lock(int file, Range block, short type) {
  struct flock lock = lock_on(block, type);
  return fcntl(file, F_OFD_SETLK, &lock) == 0;
}

}  // namespace

SegmentPtr Segment::create(size_t size) {
  auto segment = std::make_shared<Segment>();
  segment->owned_ = true;
  segment->id_ = random_secret()[0] | 1;
  std::lock_guard lock(segments.mutex);
  const int file = segment->file_ = memfd_create("tensorxfer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (file < 0 || ftruncate(file, size) || fcntl(file, F_ADD_SEALS, kSegmentSeals) ||
      pwrite(file, &segment->id_, sizeof segment->id_, 0) < 0) {
    throw exhausted("create shared memory");
  }
  segment->map(file, size);
  return segment;
}

SegmentPtr Segment::open(const Fd& file) {
  auto segment = std::make_shared<Segment>();
  struct stat status;
  const int seals = fcntl(file.get(), F_GET_SEALS);
  require(seals >= 0 && (seals & kSegmentSeals) == kSegmentSeals && !fstat(file.get(), &status) &&
              pread(file.get(), &segment->id_, sizeof segment->id_, 0) == sizeof segment->id_,
          "its shared memory is not sealed");
  segment->inode_ = status.st_ino;

  std::lock_guard lock(segments.mutex);
  for (Segment* other : segments.all) {
    if (other->owned_ || other->id_ != segment->id_ || other->inode_ != segment->inode_) continue;
    if (SegmentPtr known = other->weak_from_this().lock()) return known;
  }
  // A mapping keeps its description open, in a forked child too. So the locks get another one.
  if ((segment->file_ = reopen(file.get())) < 0) throw exhausted("open a peer's shared memory");
  segment->map(file.get(), status.st_size);
  return segment;
}

void Segment::map(int file, size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) throw exhausted(concat("map ", size, " bytes of shared memory"));
  madvise(data, size, MADV_DONTDUMP);  // a core dump would give pages to all that is unused
  data_ = static_cast<std::byte*>(data);
  size_ = size;
  segments.all.insert(this);
}

Segment::~Segment() {
  std::unique_lock lock(segments.mutex);
  segments.all.erase(this);
  if (file_ >= 0) close(file_);
  lock.unlock();
  if (data_) munmap(data_, size_);
}

std::shared_ptr<void> Segment::hold(Range block) {
  {
    std::lock_guard lock(segments.mutex);
    Held& held = held_.try_emplace(block.offset, block.size, 0).first->second;
    if (held.count == 0 && !owned_ && !set_lock(file_, block, F_RDLCK)) {
      held_.erase(block.offset);
      throw exhausted("hold a peer's shared memory");
    }
    ++held.count;
  }
  return {data_ + block.offset, [self = shared_from_this(), block](void*) { self->drop(block); }};
}

void Segment::drop(Range block) noexcept {
  if (inherited_) return;
  std::lock_guard lock(segments.mutex);
  const auto held = held_.find(block.offset);
  if (--held->second.count > 0) return;
  if (!owned_) set_lock(file_, {block.offset, held->second.size}, F_UNLCK);
  held_.erase(held);
}

std::optional<Range> Segment::held_at(uint64_t offset) const {
  std::lock_guard lock(segments.mutex);
  auto held = held_.upper_bound(offset);
  if (held == held_.begin() || offset - (--held)->first >= held->second.size) return std::nullopt;
  return Range{held->first, held->second.size};
}

bool Segment::is_held_elsewhere(Range block) const {
  if (held_at(block.offset)) return true;  // for a child: see lock_for_child()
  struct flock lock = lock_on(block, F_WRLCK);
  return fcntl(file_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void Segment::reserve_pages(Range block) {
  // A signal makes the kernel undo the call, so a long one might never end under a profiler.
  constexpr uint64_t kStep = 1 << 20;
  for (uint64_t done = 0; done < block.size;) {
    const uint64_t step = std::min(kStep, block.size - done);
    if (fallocate(file_, 0, block.offset + done, step) == 0) {
      done += step;
    } else if (errno != EINTR) {
      const Error error = exhausted(concat("allocate ", block.size, " bytes of shared memory"));
      if (done > 0) free_pages({block.offset, done});
      throw error;
    }
  }
}

void Segment::free_pages(Range block) {
  fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block.offset, block.size);
}

// If the child cannot have locks of its own, this process never gives those blocks up.
void Segment::lock_for_child() {
  if (held_.empty()) return;
  childs_file_ = reopen(file_);
  for (auto& [offset, held] : held_) {
    held.count += !set_lock(childs_file_, {offset, held.size}, F_RDLCK);
  }
}

void Segment::become_inherited() {
  inherited_ = true;
  if (held_.empty()) munmap(std::exchange(data_, nullptr), size_);
  if (held_.empty() || childs_file_ >= 0) close(file_);
  file_ = -1;
}

const int Segment::fork_hooks_ = pthread_atfork(
    [] {
      segments.mutex.lock();
      for (Segment* segment : segments.all) segment->lock_for_child();
    },
    [] {
      for (Segment* segment : segments.all) {
        if (segment->childs_file_ >= 0) close(std::exchange(segment->childs_file_, -1));
      }
      segments.mutex.unlock();
    },
    [] {
      for (Segment* segment : std::exchange(segments.all, {})) segment->become_inherited();
      segments.mutex.unlock();
    });

}  // namespace tx::shared
