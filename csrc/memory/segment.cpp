#include "memory/segment.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <mutex>
#include <set>

#include "base/secret.h"

namespace tx::shared {

// Peers can write anything here, which harms only the tensors that they could write to anyway.
struct Segment::Header {
  uint64_t id;
  std::atomic<uint32_t> last_holder, columns;
};

// Only `last` changes while a process holds the block, and it only falls. So a read that races that
// write still gives a range that has every child in it.
struct Segment::Entry {
  uint32_t holder;  // 0 in an empty entry
  uint16_t first, last;
};

namespace {

// The table is cut into tiles of a few columns, each as large as the mapped part. Most segments
// have only a few holders, and so use only the first tile.
constexpr size_t kColumnsPerTile = 8, kColumns = 4096, kTiles = kColumns / kColumnsPerTile;

// A lock on one of the first kColumns bytes claims that column. Each holder then has a range of
// bytes, of which the last is its own. Once its children have used up the others, they share one.
constexpr uint16_t kItself = UINT16_MAX;
uint16_t byte_for_child(uint64_t child) { return std::min<uint64_t>(child, kItself - 1); }
off_t byte_of(uint32_t holder, uint16_t byte) { return off_t(holder) << 16 | byte; }

// Every segment of the process. The lock also covers their descriptors and what they hold.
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
  return ::open(path, O_RDWR | O_CLOEXEC);
}

struct flock lock_on(off_t first, off_t last, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = first;
  lock.l_len = last - first + 1;
  return lock;
}

bool lock_byte(int file, off_t byte, short type = F_RDLCK) {
  struct flock lock = lock_on(byte, byte, type);
  return fcntl(file, F_OFD_SETLK, &lock) == 0;
}

bool is_locked_by_another(int file, off_t first, off_t last) {
  struct flock lock = lock_on(first, last, F_WRLCK);
  return fcntl(file, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace

// ---- Mapping ----

SegmentPtr Segment::create(size_t size) {
  auto segment = std::make_shared<Segment>();
  segment->id_ = random_secret()[0] | 1;
  std::lock_guard lock(segments.mutex);
  const int file = segment->passed_file_ =
      memfd_create("tensorxfer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (file < 0 || ftruncate(file, size * (1 + kTiles)) || !seal_size(file) ||
      pwrite(file, &segment->id_, sizeof segment->id_, 0) < 0 ||
      (segment->file_ = reopen(file)) < 0) {
    throw exhausted("create shared memory");
  }
  segment->map(file, size);
  segment->become_holder();
  return segment;
}

SegmentPtr Segment::open(const Fd& file) {
  auto segment = std::make_shared<Segment>();
  struct stat status;
  require(is_size_sealed(file) && !fstat(file.get(), &status) &&
              size_t(status.st_size) >= kUnit * (1 + kTiles) &&
              pread(file.get(), &segment->id_, sizeof segment->id_, 0) == sizeof segment->id_,
          "its shared memory is not a sealed segment");
  segment->inode_ = status.st_ino;

  std::lock_guard lock(segments.mutex);
  for (Segment* other : segments.all) {
    if (other->id_ != segment->id_ || other->inode_ != segment->inode_) continue;
    if (SegmentPtr known = other->weak_from_this().lock()) return known;
  }
  if ((segment->file_ = reopen(file.get())) < 0) throw exhausted("open a peer's shared memory");
  segment->map(file.get(), status.st_size / (1 + kTiles));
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
  for (int file : {passed_file_, file_}) {
    if (file >= 0) close(file);
  }
  lock.unlock();
  if (data_) munmap(data_, size_);
}

Segment::Header& Segment::header() const { return *reinterpret_cast<Header*>(data_); }

// ---- Holding ----

void Segment::become_holder() {
  for (column_ = 0; !lock_byte(file_, column_, F_WRLCK);) {
    if (errno != EAGAIN) throw exhausted("lock shared memory");
    if (++column_ < kColumns) continue;
    throw Error(ErrorCode::kLimitExceeded, "At most ", kColumns,
                " processes can hold the shared tensors of one sender.");
  }
  const uint32_t holder = std::max<uint32_t>(++header().last_holder, 1);
  if (!lock_byte(file_, column_) || !lock_byte(file_, byte_of(holder, kItself))) {
    throw exhausted("lock shared memory");
  }
  holder_ = holder;
  for (uint32_t columns = header().columns; columns <= column_;) {
    if (header().columns.compare_exchange_weak(columns, column_ + 1)) break;
  }
}

off_t Segment::position_of(Range block, size_t column) const {
  static_assert(kColumnsPerTile * sizeof(Entry) == kUnit);
  return size_ * (1 + column / kColumnsPerTile) + block.row % (size_ / kUnit) * kUnit +
         column % kColumnsPerTile * sizeof(Entry);
}

bool Segment::write_entry(Range block, const Entry& entry) const {
  return pwrite(file_, &entry, sizeof entry, position_of(block, column_)) == sizeof entry;
}

// Only the owner reads the table, so it needs no entry for what it holds itself.
std::shared_ptr<void> Segment::hold(Range block) {
  {
    std::lock_guard lock(segments.mutex);
    if (holder_ == 0) become_holder();
    Held& held = held_.try_emplace(block.offset, Held{block, children_ + 1}).first->second;
    if (held.count == 0 && !is_owned()) {
      Entry earlier{};  // children may have the block from an earlier time that it was held
      const bool has_read =
          pread(file_, &earlier, sizeof earlier, position_of(block, column_)) >= 0;
      if (earlier.holder == holder_) held.first_child = earlier.first;
      if (!has_read || !write_entry(block, {holder_, byte_for_child(held.first_child), kItself})) {
        held_.erase(block.offset);
        throw exhausted("hold a peer's shared memory");
      }
    }
    ++held.count;
  }
  return {data_ + block.offset,
          [self = shared_from_this(), block](void*) { self->drop(block.offset); }};
}

void Segment::drop(uint64_t offset) noexcept {
  if (inherited_) return;
  std::lock_guard lock(segments.mutex);
  auto& [block, first_child, count] = held_.at(offset);
  if (count > 1) return void(--count);
  // If the entry cannot be written, this process goes on holding the block.
  if (children_ >= first_child) {
    if (!write_entry(block, {holder_, byte_for_child(first_child), byte_for_child(children_)}))
      return;
  } else if (!is_owned() && !write_entry(block, {})) {
    return;
  }
  held_.erase(offset);
  has_dropped_ = true;
}

std::optional<Range> Segment::held_at(uint64_t offset) const {
  std::lock_guard lock(segments.mutex);
  auto held = held_.upper_bound(offset);
  if (held == held_.begin() || offset - (--held)->first >= held->second.block.size)
    return std::nullopt;
  return held->second.block;
}

bool Segment::is_held(Range block) const {
  if (held_at(block.offset)) return true;
  const size_t columns = std::min<size_t>(header().columns, kColumns);
  for (size_t column = 0; column < columns; column += kColumnsPerTile) {
    std::array<Entry, kColumnsPerTile> entries;
    if (pread(file_, entries.data(), kUnit, position_of(block, column)) != kUnit) return true;
    for (const auto& [holder, first, last] : entries) {
      if (holder && first <= last &&
          is_locked_by_another(file_, byte_of(holder, first), byte_of(holder, last))) {
        return true;
      }
    }
    // A holder would otherwise extend its stale entry to the children that it has forked since.
    if (std::ranges::any_of(entries, &Entry::holder) &&
        pwrite(file_, (entries = {}).data(), kUnit, position_of(block, column)) != kUnit) {
      return true;
    }
  }
  return false;
}

// ---- Pages ----

void Segment::reserve_pages(Range block) {
  // A signal makes the kernel undo the call, so a long one might never end under a profiler.
  constexpr uint64_t kStep = 1 << 20;
  for (uint64_t done = 0; done < block.size;) {
    const uint64_t step = std::min(kStep, block.size - done);
    if (fallocate(file_, 0, block.offset + done, step) == 0) {
      done += step;
    } else if (errno != EINTR) {
      const Error error = exhausted(concat("allocate ", block.size, " bytes of shared memory"));
      free_pages({block.offset, done});
      throw error;
    }
  }
}

void Segment::free_pages(Range block) {
  fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block.offset, block.size);
}

// The owner has a lock for as long as it lives, and no block can get a new holder after that.
void Segment::trim_orphans() {
  std::lock_guard lock(segments.mutex);
  for (Segment* segment : segments.all) {
    if (segment->is_owned() || !segment->has_dropped_ ||
        is_locked_by_another(segment->file_, 0, kColumns)) {
      continue;
    }
    uint64_t start = kUnit;
    for (const auto& [offset, held] : segment->held_) {
      if (offset > start) segment->free_pages({start, offset - start});
      start = std::max(start, offset + held.block.size);
    }
    segment->free_pages({start, segment->size_ - start});
    segment->has_dropped_ = false;
  }
}

// ---- Forking ----

// If the child cannot have locks of its own, this process never gives those blocks up.
void Segment::lock_for_child() {
  if (held_.empty()) return;
  childs_file_ = reopen(file_);
  if (lock_byte(childs_file_, column_) &&
      lock_byte(childs_file_, byte_of(holder_, byte_for_child(++children_)))) {
    return;
  }
  if (childs_file_ >= 0) close(std::exchange(childs_file_, -1));
  for (auto& [offset, held] : held_) ++held.count;
}

void Segment::become_inherited() {
  inherited_ = true;
  if (is_owned()) close(passed_file_);
  if (held_.empty()) munmap(std::exchange(data_, nullptr), size_);
  if (held_.empty() || childs_file_ >= 0) close(file_);
  passed_file_ = file_ = -1;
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
