#include "python/threads.h"

#include "base/fd.h"
#include "base/preflight.h"

namespace tx {
namespace {

constexpr std::string_view kStarting = "start the thread for backends and GPUs";
constexpr size_t kDescriptorsForImports = 8;
// The address space that a thread needs. If glibc cannot reserve 128 MiB for the thread's own heap,
// it maps a page for each allocation.
constexpr size_t kThreadMemory = 160 << 20;

struct BackendService {
  std::mutex mutex;
  std::weak_ptr<Service> running;
  std::vector<std::shared_ptr<void>> to_destroy;  // objects that wait for a thread with the GIL
};

thread_local bool may_run_python = false;

// The thread keeps one Python thread state for its life, and with it its threading.local()s.
void serve_with_thread_state(const std::function<void()>& serve) {
  if (!Py_IsInitialized()) return;
  WithGil gil;
  WithoutGil between_calls;
  serve();
}

void destroy_pending() {
  BackendService& service = process_singleton<BackendService>();
  WithGil gil;
  const MayRunPython allowed;
  std::unique_lock lock(service.mutex);
  const auto to_destroy = std::exchange(service.to_destroy, {});
  lock.unlock();
}

}  // namespace

ServicePtr start_python_service(const char* name) {
  require_descriptors(kStarting, kDescriptorsForImports);
  require_memory(kStarting, kThreadMemory);
  return Service::start(name, serve_with_thread_state);
}

ServicePtr backend_service() {
  BackendService& service = process_singleton<BackendService>();
  std::lock_guard lock(service.mutex);
  ServicePtr running = service.running.lock();
  if (running) return running;
  service.running = running = start_python_service("tx-backend");
  if (!service.to_destroy.empty()) running->post(destroy_pending);
  return running;
}

std::string text_of(const nb::python_error& error) {
  const nb::object text = nb::steal(PyObject_Str(error.value().ptr()));
  const nb::object bytes =
      nb::steal(text ? PyUnicode_AsEncodedString(text.ptr(), "utf-8", "replace") : nullptr);
  PyErr_Clear();
  if (bytes && PyBytes_GET_SIZE(bytes.ptr()) > 0) return PyBytes_AS_STRING(bytes.ptr());
  return Py_TYPE(error.value().ptr())->tp_name;
}

MayRunPython::MayRunPython() : before_(std::exchange(may_run_python, true)) {}

MayRunPython::~MayRunPython() { may_run_python = before_; }

void destroy_under_gil(std::shared_ptr<void> object) noexcept {
  // Clear the flag meanwhile: a finalizer may call the core, which may then drop another object
  // while it holds its lock.
  if (std::exchange(may_run_python, false)) {
    object.reset();
    may_run_python = true;
    return;
  }
  BackendService& service = process_singleton<BackendService>();
  bool first = false;
  const std::optional<Error> no_thread = error_of([&] {
    {
      std::lock_guard lock(service.mutex);
      service.to_destroy.push_back(std::move(object));
      first = service.to_destroy.size() == 1;
    }
    if (Py_IsInitialized()) backend_service()->post(destroy_pending);
  });
  // Queue one call at most, since it destroys all the objects and the interpreter's queue is short.
  if (no_thread && first) Py_AddPendingCall([](void*) { return destroy_pending(), 0; }, nullptr);
  std::construct_at(&object);  // leak the object if there was no memory to add it to the list
}

}  // namespace tx
