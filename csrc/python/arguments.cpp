#include "python/arguments.h"

#include <charconv>

#include "protocol/wire.h"

namespace tx {
namespace {

// An attribute of one of our Python modules, which is looked up once and never released.
struct Imported {
  nb::handle get() {
    if (!object) object = nb::object(nb::module_::import_(module).attr(name)).release();
    return object;
  }

  const char *module, *name;
  nb::handle object = {};
};

Imported address_class{"tensorxfer.address", "Address"};
Imported message_class{"tensorxfer.message", "Message"};
Imported any_tag{"tensorxfer.message", "ANY_TAG"};
Imported part_class{"tensorxfer._values.selection", "Part"};

}  // namespace

std::string encode_tag(nb::handle tag, bool is_receive) {
  std::string text;
  if (PyUnicode_Check(tag.ptr())) {
    text.append("\"").append(to_utf8(tag)).append("\"");
  } else if (PyIndex_Check(tag.ptr()) && !PyBool_Check(tag.ptr())) {
    nb::object number = own(PyNumber_Index(tag.ptr()));
    int overflow;
    long long small = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
    text = overflow ? nb::str(number).c_str() : std::to_string(small);
  } else if (!tag.is(any_tag.get())) {
    throw Error(ErrorCode::kBadType, "A tag is an int or a str, not a ",
                Py_TYPE(tag.ptr())->tp_name, ".");
  } else if (is_receive) {
    text = kAnyTag;
  } else {
    throw Error(ErrorCode::kBadType, "ANY_TAG is only for receives. Send with an int or a str.");
  }
  if (text.size() > kMaxTag)
    throw Error(ErrorCode::kBadValue, "A tag may be up to ", kMaxTag, " bytes long.");
  return text;
}

// A peer may have sent any bytes as a tag. Those that are no literal become a str as they are.
nb::object decode_tag(std::string_view text) {
  if (text.size() >= 2 && text.starts_with('"')) return to_str(text.substr(1, text.size() - 2));
  long long small;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), small);
  if (text.empty() || end != text.data() + text.size()) return to_str(text);
  return own(error == std::errc() ? PyLong_FromLongLong(small)
                                  : PyLong_FromString(std::string(text).c_str(), nullptr, 10));
}

std::string_view address_in(nb::handle address) {
  if (PyUnicode_Check(address.ptr())) return to_utf8(address);
  throw Error(ErrorCode::kBadType, "An address is a str, not a ", Py_TYPE(address.ptr())->tp_name,
              ". Pass the peer's Endpoint.address.");
}

nb::object sources_in(nb::handle source) {
  PyObject* object = source.ptr();
  if (source.is_none() || PyUnicode_Check(object)) return nb::borrow(source);
  if (PyBytes_Check(object) || !Py_TYPE(object)->tp_iter) address_in(source);
  nb::tuple members(source);
  for (nb::handle member : members) address_in(member);
  if (members.size() == 0) {
    throw Error(ErrorCode::kBadValue,
                "source is an empty list, so no message could come. Pass None for any peer.");
  }
  return members.size() == 1 ? nb::object(members[0]) : std::move(members);
}

bool is_part(nb::handle object) { return object.type().is(part_class.get()); }

Indexer::Result apply_packed(Indexer& indexer, Indexer::Result whole, size_t itemsize,
                             nb::handle indices) {
  for (nb::handle index : indices) {
    const std::string_view array = bytes_in(index[1]);
    whole = indexer.apply(whole.view, itemsize, whole.shape, bytes_in(index[0]), {&array, 1});
  }
  return whole;
}

nb::object make_address(std::string_view text) {
  return own(PyObject_CallOneArg(address_class.get().ptr(), to_str(text).ptr()));
}

nb::object make_message(nb::object value, nb::object peer, nb::object tag) {
  const nb::tuple arguments = nb::make_tuple(nb::make_tuple(value, peer, tag));
  auto* type = reinterpret_cast<PyTypeObject*>(message_class.get().ptr());
  return own(PyTuple_Type.tp_new(type, arguments.ptr(), nullptr));
}

}  // namespace tx
