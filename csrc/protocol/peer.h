// Another endpoint, as this one knows it. Used under the engine's lock.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "protocol/address.h"
#include "protocol/event_log.h"

namespace tx {

class Link;
struct Transfer;
using TransferPtr = std::shared_ptr<Transfer>;

struct Peer {
  enum class Role {
    kMember,     // named by its address, so messages may go both ways
    kPublisher,  // named by a ticket, so this endpoint may only fetch from it and write to it
    kAlias,      // named as "host:port", so it stands for the member that answers there
  };

  Peer(Role role, Address address)
      : role(role), address(address), dial_address(address), text(address.text()) {}

  const Role role;
  const Address address;
  // If the peer was reached through an alias, that host and port replace its own.
  Address dial_address;
  const std::string text;
  PeerHistoryPtr history;
  Ticket ticket;                 // for a publisher: the ticket that it was last dialled with
  std::shared_ptr<Peer> member;  // for an alias: the member that last answered

  // Messages are sent on the first link. There are two if both sides dialled at once.
  std::vector<Link*> links;
  bool dialing = false;
  std::map<uint64_t, TransferPtr> waiting;  // the transfers that wait for the dial, by id
  std::optional<Error> lost;                // why it has no link, until the next dial
  bool closed = false;  // it has closed its endpoint, and declined what it had not received
  uint64_t epoch = 0;   // the newest Sender::epoch that its messages have carried

  // For receives from a list. The turns are numbers from Matcher::next_number().
  bool listed = false;       // such a receive has named it
  uint64_t served_turn = 0;  // when such a receive last matched one of its messages
  uint64_t loss_turn = 0;    // when it was found to be lost; 0 once a receive has reported that
  Time lost_at;              // when a dial last failed
};
using PeerPtr = std::shared_ptr<Peer>;

}  // namespace tx
