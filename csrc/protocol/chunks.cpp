#include "protocol/chunks.h"

#include <algorithm>

#include "protocol/route.h"

namespace tx {
namespace {

constexpr size_t kTrialSize = 64 * KiB;
constexpr size_t kMaxListed = 256;  // routes in a list, or GPUs
constexpr uint64_t kLargestPiece = uint64_t(1) << 48;

bool lists(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

void put_names(Writer& out, const std::vector<std::string>& names) {
  out.put(uint32_t(names.size()));
  for (const std::string& name : names) out.text(name);
}

std::vector<std::string> get_names(Reader& in) {
  const auto count = in.get<uint32_t>();
  require(count <= kMaxListed, "too many routes");
  std::vector<std::string> names(count);
  for (std::string& name : names) name = in.text();
  return names;
}

}  // namespace

bool Preferences::allows(std::string_view name) const { return lists(host, name); }
bool Preferences::allows_for_gpus(std::string_view name) const { return lists(gpu, name); }
bool Preferences::is_automatic(std::string_view name) const { return lists(automatic, name); }

std::vector<std::string> Preferences::backends(std::string_view link) const {
  std::vector<std::string> names(host.begin(), std::ranges::find(host, link));
  for (const char* route : kLinkRouteNames) std::erase(names, route);
  return names;
}

std::string Profile::encode() const {
  std::string body;
  Writer out(body);
  for (auto* names : {&preferences.host, &preferences.gpu, &preferences.automatic}) {
    put_names(out, *names);
  }
  out.put(uint8_t(preferences.allows_staging)).text(preferences.rdma_obstacle);
  out.text(machine).text(process).array(gpus);
  return body;
}

Profile Profile::decode(std::string_view body) {
  Reader in(body);
  Profile profile{
      {get_names(in), get_names(in), get_names(in), in.get<uint8_t>() != 0, std::string(in.text())},
      std::string(in.text()),
      std::string(in.text()),
      in.array<int32_t>()};
  require(profile.gpus.size() <= kMaxListed, "too many GPUs");
  return profile;
}

std::string OpenRequest::encode() const {
  std::string body;
  Writer(body).text(route).text(process).put(device).put(uint8_t(rdma_only));
  return body;
}

OpenRequest OpenRequest::decode(std::string_view body) {
  Reader in(body);
  return {std::string(in.text()), std::string(in.text()), in.get<int32_t>(),
          in.get<uint8_t>() != 0};
}

std::string OpenAnswer::encode() const {
  std::string body;
  Writer(body).text(refusal).text(address).text(device);
  return body;
}

OpenAnswer OpenAnswer::decode(std::string_view body) {
  Reader in(body);
  return {std::string(in.text()), std::string(in.text()), std::string(in.text())};
}

std::string trial_bytes(const TrialPattern& pattern) {
  std::string bytes(bytes_of(pattern));
  while (bytes.size() < kTrialSize) bytes += bytes;
  return bytes;
}

std::string encode_chunk(ChunkHeader header, std::span<const Descriptor> descriptors) {
  std::string body;
  body.reserve(sizeof header + descriptors.size_bytes());
  Writer out(body);
  out.put(header);
  for (const Descriptor& descriptor : descriptors) out.put(descriptor);
  return body;
}

std::vector<Descriptor> decode_descriptors(Reader& in) {
  std::vector<Descriptor> descriptors;
  while (!in.rest().empty()) {
    const uint64_t size = descriptors.emplace_back(in.get<Descriptor>()).size;
    require(size > 0 && size <= kLargestPiece && descriptors.size() <= kMaxChunkPieces,
            "a chunk's pieces are out of range");
  }
  return descriptors;
}

}  // namespace tx
