// Writes plain values to a byte string, and reads them back with every bound checked.
// A Writer or a Reader is used by one thread at a time.
#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace tx {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

constexpr size_t KiB = 1 << 10;
constexpr size_t MiB = 1 << 20;

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// A type that can go on the wire as it is. It has no padding, so no uninitialised bytes are sent.
template <class T>
concept Plain = std::has_unique_object_representations_v<T>;

template <Plain T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Appends to `out`. A text or an array is preceded by its size in bytes, as a uint32_t.
class Writer {
 public:
  explicit Writer(std::string& out) : out_(out) {}

  template <Plain T>
  Writer& put(const T& value) {
    out_ += bytes_of(value);
    return *this;
  }

  Writer& text(std::string_view text) {
    put(static_cast<uint32_t>(text.size()));
    out_ += text;
    return *this;
  }

  template <Plain T>
  Writer& array(const std::vector<T>& items) {
    return text({reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)});
  }

 private:
  std::string& out_;
};

// Reads what a Writer wrote. Malformed input throws kPeerLost, as require() does.
class Reader {
 public:
  explicit Reader(std::string_view in) : in_(in) {}

  std::string_view take(size_t size) {
    require(size <= in_.size(), "a field is cut short");
    std::string_view taken = in_.substr(0, size);
    in_.remove_prefix(size);
    return taken;
  }

  template <Plain T>
  T get() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view text() { return take(get<uint32_t>()); }

  template <Plain T>
  std::vector<T> array() {
    std::string_view raw = text();
    require(raw.size() % sizeof(T) == 0, "an array ends inside an item");
    std::vector<T> items(raw.size() / sizeof(T));
    if (!items.empty()) std::memcpy(items.data(), raw.data(), raw.size());
    return items;
  }

  // The bytes that have not been read yet.
  std::string_view rest() const { return in_; }

 private:
  std::string_view in_;
};

}  // namespace tx
