// The copy kernel of the stand-in array libraries, for any strides and for casts between floats.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "memory.h"
#include "streams.h"

namespace stand_in {
namespace {

// As CASTS in arrays/elements.py. Elements of kSame are copied unchanged.
enum class Format : int64_t { kSame, kFloat16, kBfloat16, kFloat32, kFloat64 };

struct Operand {
  // `fields` are the address, the format, the item size, and then the strides in bytes.
  Operand(const int64_t* fields, size_t rank)
      : address(fields[0]),
        format(Format(fields[1])),
        itemsize(fields[2]),
        strides(fields + 3, fields + 3 + rank) {}

  // Returns the memory of the first element, having checked that of all the elements.
  std::byte* bytes(const std::vector<int64_t>& shape, const Context* context) const {
    int64_t low = 0, high = itemsize;
    for (size_t i = 0; i < shape.size(); ++i)
      (strides[i] < 0 ? low : high) += (shape[i] - 1) * strides[i];
    return device_bytes(address + low, high - low, context) - low;
  }

  CUdeviceptr address;
  Format format;
  int64_t itemsize;
  std::vector<int64_t> strides;
};

template <class T>
T load_as(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Every cast goes through float32, as on a GPU.
float load_float(const std::byte* from, Format format) {
  if (format == Format::kFloat16) return load_as<_Float16>(from);
  if (format == Format::kBfloat16)
    return std::bit_cast<float>(uint32_t(load_as<uint16_t>(from)) << 16);
  return format == Format::kFloat32 ? load_as<float>(from) : load_as<double>(from);
}

void store_float(std::byte* to, Format format, float value) {
  auto store = [to](auto element) { std::memcpy(to, &element, sizeof element); };
  if (format == Format::kFloat16) return store(_Float16(value));
  if (format == Format::kFloat32) return store(value);
  if (format == Format::kFloat64) return store(double(value));
  const uint32_t bits = std::bit_cast<uint32_t>(value);  // rounded to the nearest, and ties to even
  store(uint16_t(std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

struct ElementCopy {
  void run(std::byte* to, const std::byte* from, size_t axis) const {
    if (axis < shape.size()) {
      for (int64_t i = 0; i < shape[axis]; ++i) {
        run(to + i * target.strides[axis], from + i * source.strides[axis], axis + 1);
      }
    } else if (target.format == Format::kSame) {
      std::memmove(to, from, target.itemsize);
    } else {
      store_float(to, target.format, load_float(from, source.format));
    }
  }

  std::vector<int64_t> shape;  // has no 0
  Operand target, source;
};

}  // namespace

extern "C" int stand_in_copy_elements(CUstream handle, size_t rank, const int64_t* shape,
                                      const int64_t* target, const int64_t* source) {
  return call([&] {
    const auto stream = stream_of(handle);
    const ElementCopy copy{{shape, shape + rank}, {target, rank}, {source, rank}};
    auto step = [copy, context = stream->context] {
      copy.run(copy.target.bytes(copy.shape, context), copy.source.bytes(copy.shape, context), 0);
      return true;
    };
    enqueue(stream, {"a copy", step});
  });
}

}  // namespace stand_in
