#include "python/methods.h"

#include "python/endpoint.h"
#include "transport/common/cuda/driver.h"

namespace tx {
namespace {

// The five parameters of a method, of which the first `positional` can be passed by position.
class Parameters {
 public:
  using Values = std::array<nb::handle, 5>;

  // A required parameter has a null default.
  Parameters(const char* method, size_t positional, std::array<const char*, 5> names,
             Values defaults)
      : method_(method), positional_(positional), defaults_(defaults) {
    for (size_t i = 0; i < names.size(); ++i) {
      names_[i] = own(PyUnicode_InternFromString(names[i])).release();
    }
  }

  Values bind(PyObject* const* arguments, size_t count, PyObject* keywords) const {
    if (count > positional_) {
      refuse("takes at most ", positional_, " positional arguments, but ", count, " were given");
    }
    Values values = defaults_;
    std::copy_n(arguments, count, values.begin());
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
      const nb::handle keyword = PyTuple_GET_ITEM(keywords, i);
      const size_t position = position_of(keyword);
      if (position < count) refuse("got multiple values for argument '", to_utf8(keyword), "'");
      values[position] = arguments[count + i];
    }
    for (size_t i = count; i < positional_; ++i) {
      if (!values[i]) refuse("is missing the required argument '", to_utf8(names_[i]), "'");
    }
    return values;
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... problem) const {
    throw Error(ErrorCode::kBadType, "Endpoint.", method_, "() ", problem...);
  }

  size_t position_of(nb::handle keyword) const {
    auto name = std::ranges::find(names_, keyword.ptr(), &nb::handle::ptr);
    if (name == names_.end()) {  // it may not be interned
      name = std::ranges::find_if(names_, [&](nb::handle one) { return one.equal(keyword); });
    }
    if (name == names_.end())
      refuse("got an unexpected keyword argument ", nb::repr(keyword).c_str());
    return name - names_.begin();
  }

  const char* const method_;
  const size_t positional_;
  const Values defaults_;
  Values names_;
};

nb::handle zero() { return nb::int_(0).release(); }

// Calls `call` with the endpoint's native half. An error's `transfer` becomes a Transfer.
template <class Call>
PyObject* call_core(nb::handle self, Call call) {
  static const nb::handle core_name = PyUnicode_InternFromString("_core");
  try {
    try {
      const nb::object core = self.attr(core_name);
      return call(nb::cast<Endpoint&>(core)).release().ptr();
    } catch (nb::python_error& error) {
      if (nb::hasattr(error.value(), "transfer")) {
        call_python(self, "_wrap_transfer", nb::make_tuple(error.value()));
      }
      throw;
    } catch (const std::exception&) {
      raise_in_python(std::current_exception());
    }
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* call_send(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                    PyObject* keywords) {
  return call_core(self, [&](Endpoint& endpoint) -> nb::object {
    static const Parameters parameters("send", 2, {"value", "to", "tag", "share", "timeout"},
                                       {nullptr, nullptr, zero(), Py_False, Py_Ellipsis});
    const auto [value, to, tag, share, timeout] = parameters.bind(arguments, count, keywords);
    endpoint.send(value, to, tag, !share.is(Py_False) && bool(nb::bool_(share)), timeout);
    return nb::none();
  });
}

template <auto kReceive>
PyObject* call_receive(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                       PyObject* keywords) {
  return call_core(self, [&](Endpoint& endpoint) {
    static const Parameters parameters(kReceive == &Endpoint::recv ? "recv" : "recv_from", 1,
                                       {"source", "tag", "into", "device", "timeout"},
                                       {Py_None, zero(), Py_None, Py_None, Py_Ellipsis});
    const auto [source, tag, into, device, timeout] = parameters.bind(arguments, count, keywords);
    nb::object output_device = nb::none();
    if (!device.is_none() || (into.is_none() && cuda::started())) {
      output_device =
          call_python("tensorxfer._values.gpu", "output_device", nb::make_tuple(device));
    }
    return (endpoint.*kReceive)(source, tag, into, output_device, timeout);
  });
}

// A method that calls native code, and has the attributes of its Python declaration. Those include
// `__class__`, so `inspect` and `unittest.mock` take it for that function.
struct Method {
  PyObject base;
  vectorcallfunc call;
  PyObject* declaration;
};

template <auto kCall>
PyObject* call_method(PyObject*, PyObject* const* arguments, size_t flags, PyObject* keywords) {
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  if (count == 0) return PyErr_Format(PyExc_TypeError, "The method was called with no Endpoint.");
  return kCall(arguments[0], arguments + 1, count - 1, keywords);
}

PyObject* bind_method(PyObject* method, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(method, instance) : Py_NewRef(method);
}

PyObject* attribute_of_method(PyObject* method, PyObject* name) {
  for (const char* own_name : {"__call__", "__get__", "__reduce_ex__", "__reduce__"}) {
    if (PyUnicode_CompareWithASCIIString(name, own_name) == 0) {
      return PyObject_GenericGetAttr(method, name);
    }
  }
  return PyObject_GetAttr(reinterpret_cast<Method*>(method)->declaration, name);
}

// A function is pickled and copied by its name.
PyObject* reduce_method(PyObject* method, PyObject*) {
  return PyObject_GetAttrString(method, "__qualname__");
}

PyTypeObject* make_method_type() {
  static PyMethodDef methods[] = {{"__reduce__", reduce_method, METH_NOARGS, nullptr}, {}};
  static PyTypeObject type = {};
  Py_SET_REFCNT(reinterpret_cast<PyObject*>(&type), 1);
  type.tp_name = "tensorxfer._core.NativeMethod";
  type.tp_basicsize = sizeof(Method);
  type.tp_flags = Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
  type.tp_vectorcall_offset = offsetof(Method, call);
  type.tp_call = PyVectorcall_Call;
  type.tp_descr_get = bind_method;
  type.tp_getattro = attribute_of_method;
  type.tp_methods = methods;
  if (PyType_Ready(&type) < 0) nb::raise_python_error();
  return &type;
}

}  // namespace

nb::object native_method(nb::handle declaration) {
  static PyTypeObject* const type = make_method_type();
  const auto name = std::string(to_utf8(declaration.attr("__name__")));
  nb::object object = own(PyType_GenericAlloc(type, 0));
  auto& method = *reinterpret_cast<Method*>(object.ptr());
  method.call = name == "send"   ? call_method<call_send>
                : name == "recv" ? call_method<call_receive<&Endpoint::recv>>
                                 : call_method<call_receive<&Endpoint::recv_from>>;
  method.declaration = declaration.inc_ref().ptr();  // Endpoint's methods are never freed
  return object;
}

void raise_in_python(const std::exception_ptr& thrown, void*) {
  auto raise = [](const Error& error) {
    nb::object exception = to_exception(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise(error);
  } catch (const std::bad_alloc&) {
    raise(os_error("allocate memory", ENOMEM));
  }
}

}  // namespace tx
