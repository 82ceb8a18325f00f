// Opens the data connections of an endpoint's tcp links (see protocol/data_connections.h), and
// keeps their total well within the process's limit on descriptors. Used under the engine's lock.
#pragma once

#include "engine/connector.h"

namespace tx {

class DataDialer {
 public:
  explicit DataDialer(Connector& connector) : connector_(connector) {}

  void add(Link& link, DataAccess access);
  void remove(const Link& link);

  // See Connector::Listener.
  Secret admit(uint64_t link_number) const;
  void on_accepted(uint64_t link_number, Connector::DataOpening opening);
  void on_dialled(uint64_t link, std::optional<Connector::DataOpening> opening);

  // Passes an epoll event to the data connection that it is for, and returns that one's link; or
  // null if it is for none.
  Link* notify(uint64_t token, bool hung_up);
  bool has_connections() const { return !by_token_.empty(); }
  // Forgets the connections that have closed.
  void trim();

 private:
  struct Entry {
    Link* link;
    DataAccess access;
    size_t dialling = 0;
  };

  void dial(uint64_t link, size_t wanted);
  void attach(Entry& entry, Connector::DataOpening opening);
  bool has_room() const;

  Connector& connector_;
  std::unordered_map<uint64_t, Entry> links_;        // by id
  std::unordered_map<uint64_t, uint64_t> accepted_;  // their ids, by DataAccess::link_number
  std::unordered_map<uint64_t, uint64_t> by_token_;  // the link of each data connection
  size_t dialling_ = 0;
};

}  // namespace tx
