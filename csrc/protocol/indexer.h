// Applies NumPy's indexing to the layout of a tensor, for `select` and for tx.at().
//
// An index has ints, slices, `...` and None, and at most one array of integers. That array becomes
// the index list of an axis (see memory/index.h), so nothing is kept for each piece that it picks.
// An Indexer is used by one thread at a time.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "base/bytes.h"
#include "memory/strided.h"

namespace tx {

// One item of an index, as tensorxfer/_values/selection.py packs it.
struct Subscript {
  enum class Kind : int64_t { kEllipsis, kNewAxis, kInteger, kSlice, kArray } kind;
  // A slice's open end is the largest or the smallest value. An array's `start` is its number.
  int64_t start, stop, step;
};

// An array of indices. Packed, it is int64s: its rank, its shape and its indices.
struct IndexArray {
  static IndexArray parse(std::string_view packed);

  std::vector<int64_t> shape;
  std::string_view indices;
};

// A View's axes, taken apart again into one for each dimension of the tensor's shape.
struct Layout {
  // An index list that spans several dimensions, as one from an array of several dimensions does.
  struct Group {
    Axis list;
    std::vector<Axis> positions;  // for each dimension, how it steps through that list
  };

  static Layout of(const View& view, size_t itemsize, std::span<const int64_t> shape);

  std::vector<Axis> axes;  // a dimension that belongs to a group has a stride of 0
  std::vector<Group> groups = {};
};

class Indexer {
 public:
  struct Result {
    View view;
    std::vector<int64_t> shape;
  };

  // The results will be written if `for_targets`, so an index may then not be repeated.
  explicit Indexer(bool for_targets) : for_targets_(for_targets) {}

  // `subscripts` is an array of Subscripts. `arrays` are packed IndexArrays, whose bytes must
  // outlive the indexer. Tensors that it indexes with equal arrays share one list. Throws
  // kMismatch, with a clause such as "has the index 9, but axis 0 has 4".
  Result apply(const View& view, size_t itemsize, std::span<const int64_t> shape,
               std::string_view subscripts, std::span<const std::string_view> arrays);

 private:
  // Some steps along an axis: first + i * step, or else those in a list.
  struct Steps {
    int64_t count, first = 0, step = 0;
    const int64_t* list = nullptr;
  };
  // The views of the results keep this alive.
  struct Lists {
    std::deque<std::vector<int64_t>> own;
    std::vector<std::shared_ptr<const void>> borrowed;
  };

  // What an index takes of some axes.
  struct Picked {
    int64_t offset = 0;
    std::vector<Axis> axes;
    std::vector<int64_t> shape;  // the array's dimensions share one of `axes`
  };

  Picked pick(std::span<const Axis> axes, std::span<const Subscript> index,
              std::span<const std::string_view> arrays);
  void add_groups(Picked& picked, std::span<const Layout::Group> groups,
                  std::span<const Subscript> index, std::span<const std::string_view> arrays);
  static Steps steps_of(const Subscript& slice, int64_t extent);
  Steps steps_of(std::string_view indices, int64_t extent, size_t axis);
  Axis take(const Axis& axis, Steps steps, int64_t& offset);

  const bool for_targets_;
  const std::shared_ptr<Lists> lists_ = std::make_shared<Lists>();
  std::map<std::pair<int64_t, std::string_view>, Steps> known_;  // by extent and indices
};

}  // namespace tx
