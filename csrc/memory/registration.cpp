#include "memory/registration.h"

namespace tx {

RegistrationPtr Registrar::add(uintptr_t address, size_t size, int device,
                               std::shared_ptr<void> guard) {
  struct Guarded {
    std::shared_ptr<void> guard;
    std::unique_ptr<Registration> registration;  // declared last, so that it ends first
  };
  static std::atomic<uint64_t> last_serial = 0;

  service->drop_discarded();  // a discarded registration may overlap the new one
  auto guarded = std::make_shared<Guarded>();
  guarded->registration = register_memory(address, size, device);
  Registration* registration = guarded->registration.get();
  registration->serial = ++last_serial;
  registration->transient = !guard && device == kHost;
  guarded->guard = std::move(guard);
  auto end = [device, guarded = std::move(guarded), service = service,
              ended = ended](Registration* ending) mutable {
    // Wake the engine only for GPU memory, which cannot be reused until the peer has unmapped it.
    error_of([&] { ended->push(ending->serial, device != kHost); });
    std::exchange(service, nullptr)->discard(std::move(guarded));
  };
  return {registration, std::move(end)};
}

void RegistrationCounters::note_refusal(const Error& error) {
  std::lock_guard lock(mutex_);
  last_refusal_ = error.what();
}

std::string RegistrationCounters::last_refusal() const {
  std::lock_guard lock(mutex_);
  return last_refusal_;
}

}  // namespace tx
