#include "engine/data_dialer.h"

#include <sys/resource.h>

namespace tx {
namespace {

// A data connection has up to three descriptors, so together they take at most a fifth of all.
constexpr size_t kDescriptorsPerConnection = 16;
constexpr size_t kMostDataConnections = 1024;

}  // namespace

void DataDialer::add(Link& link, DataAccess access) {
  if (access.address) {
    link.data->dial = [this, id = link.id](size_t wanted) { dial(id, wanted); };
  } else {
    accepted_.emplace(access.link_number, link.id);
  }
  links_.emplace(link.id, Entry{&link, std::move(access)});
}

void DataDialer::remove(const Link& link) {
  const auto entry = links_.extract(link.id);
  if (entry && !entry.mapped().access.address) accepted_.erase(entry.mapped().access.link_number);
}

bool DataDialer::has_room() const {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return by_token_.size() + dialling_ <
         std::min<uint64_t>(limit.rlim_cur / kDescriptorsPerConnection, kMostDataConnections);
}

void DataDialer::dial(uint64_t link, size_t wanted) {
  Entry& entry = links_.at(link);
  for (size_t count = entry.link->data->size() + entry.dialling; count < wanted && has_room();
       ++count) {
    ++entry.dialling;
    ++dialling_;
    connector_.dial_data(entry.link->receive_state.peer, link, entry.access);
  }
}

void DataDialer::on_dialled(uint64_t link, std::optional<Connector::DataOpening> opening) {
  --dialling_;
  const auto entry = links_.find(link);
  if (entry == links_.end()) return;
  --entry->second.dialling;
  if (opening) attach(entry->second, std::move(*opening));
}

Secret DataDialer::admit(uint64_t link_number) const {
  const auto link = accepted_.find(link_number);
  if (link == accepted_.end() || !has_room()) {
    throw Error(ErrorCode::kBackendUnavailable, "it takes no data connection for that link now");
  }
  return links_.at(link->second).access.key;
}

void DataDialer::on_accepted(uint64_t link_number, Connector::DataOpening opening) {
  const auto link = accepted_.find(link_number);
  if (link != accepted_.end()) attach(links_.at(link->second), std::move(opening));
}

void DataDialer::attach(Entry& entry, Connector::DataOpening opening) {
  by_token_.emplace(opening.token, entry.link->id);
  entry.link->data->add(opening.number, opening.token, std::move(opening.channel));
}

Link* DataDialer::notify(uint64_t token, bool hung_up) {
  const auto id = by_token_.find(token);
  const auto entry = id == by_token_.end() ? links_.end() : links_.find(id->second);
  if (entry == links_.end()) return nullptr;
  Channel* channel = entry->second.link->data->channel_of(token);
  if (channel) channel->notify(hung_up);
  return entry->second.link;
}

void DataDialer::trim() {
  std::erase_if(by_token_, [&](const auto& one) {
    const auto entry = links_.find(one.second);
    return entry == links_.end() || !entry->second.link->data->channel_of(one.first);
  });
}

}  // namespace tx
