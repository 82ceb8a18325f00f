// Two GPUs, as CUDA_VISIBLE_DEVICES shows them.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "driver.h"

namespace stand_in {
namespace {

constexpr int kGpus = 2;
constexpr const char* kUuids[kGpus] = {"GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0",
                                       "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"};

// Finds a GPU by its index or by a prefix of its UUID. Returns -1 if there is none.
int gpu_named(const std::string& name) {
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    if (name == std::to_string(gpu)) return gpu;
    if (name.size() > std::strlen("GPU-a") && std::string(kUuids[gpu]).starts_with(name))
      return gpu;
  }
  return -1;
}

void get_uuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid, 0xa0 + context_of(device).gpu, sizeof *uuid);
}

}  // namespace

std::vector<Context> visible_devices() {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  std::string names = std::string(variable ? variable : "0,1") + ",";
  std::vector<Context> devices;
  for (size_t comma; (comma = names.find(',')) != names.npos; names.erase(0, comma + 1)) {
    const int gpu = gpu_named(names.substr(0, comma));
    if (gpu < 0) break;  // an invalid name also hides the devices after it
    devices.push_back({.ordinal = int(devices.size()), .gpu = gpu});
  }
  return devices;
}

Context& context_of(CUdevice device) {
  require(size_t(device) < driver.contexts.size(), CUDA_ERROR_INVALID_DEVICE);
  return driver.contexts[device];
}

extern "C" {

CUresult cuDeviceGetCount(int* count) {
  return call([&] { *count = driver.contexts.size(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call([&] { *device = context_of(ordinal).ordinal; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return call([&] { std::snprintf(name, size, "Stand-in GPU %d", context_of(device).gpu); });
}

CUresult cuDeviceTotalMem(size_t* size, CUdevice) {
  return call([&] { *size = driver.capacity; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call([&] {
    const int gpu = context_of(device).gpu;
    *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? 0xa0 + gpu : 0;
  });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return call([&] { get_uuid(uuid, device); });
}

#undef cuDeviceGetUuid  // code built for CUDA 12 calls it by this name
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return call([&] { get_uuid(uuid, device); });
}

}  // extern "C"
}  // namespace stand_in
