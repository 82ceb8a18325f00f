#include "simulation/world.h"

namespace tx::test {
namespace {

constexpr size_t kMovesAfterTheLastCall = 600;
constexpr size_t kMostRounds = 100'000;  // of settling

}  // namespace

// Each seed leaves out some kinds of event and has many of others, which finds more than an even
// mix would. Most use small tensors, which are quick and go through the same states.
World::World(uint64_t seed, Tally& tally, bool trace)
    : dice_(seed),
      tally_(tally),
      trace_(trace),
      longest_row_(dice_.one_in(16) ? Batch::kLongestRow
                                    : dice_.pick<size_t>({64, 64, 4 * KiB, 16 * KiB, 128 * KiB})),
      weather_{dice_, longest_row_ * dice_.pick({1, 4, 64}), dice_.pick({0u, 3u, 10u}),
               dice_.pick({0u, 2u, 8u})} {
  choose_transports();
  set_deleters({.plain = Batch::free_plainly});
  Batch::on_free = [this](uintptr_t address) {
    check(!fabric_.is_registered(address), "promise 3: memory is freed while it is registered");
  };
  fabric_.on_source_read = [this](uintptr_t address) {
    judge_.on_source_read(address, fabric_.leases_may_expire);
  };
  on_direct_copy = [this](pid_t process, const iovec& to, const iovec& from) {
    if (judge_.dead.contains(process)) return ESRCH;
    if (!is_mapped(from.iov_base, from.iov_len)) return EFAULT;
    if (dice_.one_in(50)) return fabric_.has_failed = true, dice_.pick({EPERM, EFAULT});
    read_remotely(to.iov_base, from.iov_base, to.iov_len);
    return 0;
  };

  // Forms differ in their number of tensors, so that no two match.
  for (size_t tensors = 1 + dice_.below(2); forms_.empty() || (tensors < 4 && dice_.one_in(2));) {
    const bool all_inline = dice_.one_in(4);
    for (Batch::Tensor& tensor : forms_.emplace_back(tensors++)) {
      tensor = {1 + dice_.below(longest_row_), all_inline || dice_.one_in(5)};
    }
  }
  for (char tag = 'a', last = 'a' + dice_.below(3); tag <= last; ++tag) tags_.push_back({tag});

  const int count = 2 + dice_.below(2);
  for (int number = 0; number < count; ++number) {
    const auto budget = dice_.pick<uint64_t>({0, 16 * longest_row_, 1024 * MiB});
    if (budget == 1024 * MiB) with_room_.insert(number);
    Node& node = nodes_.emplace_back(number, budget, fabric_, preferences_);
    // The mailbox orders peers by their place in memory, so they lie in one array.
    auto peers = std::make_shared<std::vector<Peer>>();
    for (int i = 0; i < 2 * count; ++i) {
      peers->emplace_back(i < count ? Peer::Role::kMember : Peer::Role::kOwner,
                          Address{"node", uint16_t(i % count), {}});
    }
    for (int i = 0; i < 2 * count; ++i) {
      (i < count ? node.members : node.owners).emplace_back(peers, &(*peers)[i]);
    }
  }

  auto sometimes = [&](uint64_t weight) { return weight * dice_.pick({0, 1, 3}); };
  moves_ = {{&World::work, dice_.pick({200u, 600u, 2000u})},
            {&World::send, dice_.pick({3u, 30u, 60u, 100u}), true},
            {&World::receive, dice_.pick({3u, 30u, 80u}), true},
            {&World::publish, dice_.pick({2u, 10u}), true},
            {&World::fetch, sometimes(12), true},
            {&World::release, sometimes(6)},
            {&World::cancel, sometimes(15)},
            {&World::resize, sometimes(3)},
            {&World::pass_time, sometimes(10)},
            {&World::delay, dice_.pick({3u, 30u})},
            {&World::doze, sometimes(5)},
            {&World::dial_again, sometimes(1)},
            {&World::cut, sometimes(3)},
            {&World::close, dice_.one_in(6)},
            {&World::die, dice_.one_in(4)}};
  if (dice_.one_in(4)) {  // a run for publications, which are otherwise few
    moves_.insert(moves_.end(),
                  {{&World::publish, 60, true}, {&World::fetch, 240, true}, {&World::release, 40}});
    moves_.front().weight *= 4;
  }
  // A route takes many round trips to open, which single steps would seldom get through.
  if (has_transports_) moves_.push_back({&World::hurry, dice_.pick({10u, 50u, 200u})});
}

void World::choose_transports() {
  using Mode = tx::Connection::Mode;
  const size_t small = std::max(longest_row_, 8 * KiB);
  for (const char* route : {"first", "second"}) {
    if (dice_.one_in(2)) continue;
    const Mode mode = dice_.pick({Mode::kRead, Mode::kReadByKey, Mode::kReadByKey, Mode::kReadByKey,
                                  Mode::kPush, Mode::kLossyPush, Mode::kMatchedPush});
    const bool keyless = mode != Mode::kReadByKey;
    fabric_.routes[route] = {
        .mode = mode,
        .host = keyless && dice_.one_in(2) ? Access::kDirect : Access::kRegistered,
        .gpu = keyless && dice_.one_in(2) ? Access::kDirect : Access::kNone,
        .chunk_size = dice_.pick({small, SIZE_MAX}),
        .batch_size = dice_.pick({small, 64 * MiB}),
        .batches_in_flight = 1 + dice_.below(3),
        .rdma_devices = dice_.pick<size_t>({0, 1, 1, 2}),
        .could_push = !keyless && dice_.one_in(2),
        .polled = dice_.one_in(2)};
    preferences_.host.push_back(route);
  }
  odds_ = {dice_.pick({0u, 0u, 0u, 3u}), dice_.pick({0u, 1u, 1u, 2u})};
  const bool has_backend = !preferences_.host.empty(), falls_back = !has_backend || dice_.one_in(2);
  if (falls_back) preferences_.host.insert(preferences_.host.end(), {"shm", "tcp"});
  has_transports_ = has_backend || odds_.on_gpu;
  needs_transports_ = !falls_back || odds_.on_gpu;
  fabric_.bounce_size = dice_.pick({2 * small, 8 * small});
  fabric_.failure_odds = dice_.pick({0, 0, 20, 100});
  fabric_.slow_odds = dice_.pick({0, 3, 8});
  fabric_.host_cache.set_limit(dice_.pick({32 * small, 1024 * MiB, 1024 * MiB}));
}

void World::run() {
  // In half of the runs the routes are open, and have carried a message, before any fault.
  if (has_transports_ && dice_.one_in(2)) warm_up();
  put_back_odds_ = dice_.pick({0, 2, 5});
  storm();
  put_back_odds_ = 0;
  weather_.stall_odds = fabric_.failure_odds = fabric_.slow_odds = 0;
  for (Connection& connection : connections_) {
    for (Pipe& pipe : connection.pipes) pipe.delayed = false;
  }
  settle();
  receive_the_rest();
  for (Call& call : judge_.calls)
    nodes_[call.node].rig.cancel(call.transfer, ErrorCode::kCancelled);
  settle();
  for (const Node& node : nodes_) node.rig.check_empty();
  judge_.finally();
  check_for_leaks();
}

void World::check_for_leaks() {
  for (Publication& publication : publications_) {
    nodes_[publication.owner].rig.release(publication.ticket.publication);
    copy_to_blocks(publication);
  }
  for (Call& call : judge_.calls) {
    if (call.batch) call.batch->let_go();
  }
  settle();
  // The links are still open, so nothing has been cleared away with them.
  for (const Call& call : judge_.calls) {
    check(!call.batch || call.batch->is_freed(), "a lease on ", call, " is leaked");
  }
  for (const Publication& publication : publications_) {
    check(publication.batch.is_freed(), "a lease on #", publication.serial, " is leaked");
  }
  const RegistrationCounters& counters = *fabric_.counters;
  check(odds_.on_gpu || counters.bounce_bytes <= 2 * fabric_.live_transports * fabric_.bounce_size,
        "an idle bounce pool keeps more than one buffer");
  tally_["registrations were used again"] += counters.hits;
  tally_["registrations were evicted"] += counters.evictions;

  for (Node& node : nodes_) die(node);
  settle();
  for (Node& node : nodes_) {
    check(node.rig.transports.stopped(), "promise 4: a closed endpoint's transports never stop");
  }
  fabric_.check_empty();
}

void World::warm_up() {
  const uint64_t slow_odds = std::exchange(fabric_.slow_odds, 0);
  const uint64_t stall_odds = std::exchange(weather_.stall_odds, 0);
  for (Node& node : nodes_) {
    send(node);
    send(node);
  }
  receive_the_rest();
  fabric_.slow_odds = slow_odds;
  weather_.stall_odds = stall_odds;
  storm_start_ = now_;
}

void World::storm() {
  const size_t calls = last_serial_ + (longest_row_ > 16 * KiB ? 16 : 100);
  while (last_serial_ < calls && judge_.closed.size() < nodes_.size()) make_a_move();
  // The last calls get their share of the faults too.
  std::erase_if(moves_, [](const Move& move) { return move.starts_a_call; });
  for (size_t left = kMovesAfterTheLastCall; left > 0; --left) make_a_move();
}

void World::make_a_move() {
  uint64_t total = 0;
  for (const Move& move : moves_) total += move.weight;
  const Move* move = moves_.data();
  for (uint64_t roll = dice_.below(total); roll >= move->weight; ++move) roll -= move->weight;
  Node& node = dice_.among(nodes_);
  (this->*move->make)(node);
  collect(node);
}

// Runs everything, and lets time pass, until nothing is left to do.
void World::settle() {
  if (trace_) std::cerr << "settling\n";
  for (size_t round = 0;; ++round) {
    check(round < kMostRounds, "promise 4: the endpoints never come to rest");
    if (step_all()) continue;
    Time next = kNever;
    for (const Node& node : nodes_) {
      next = std::min(
          {next, node.rig.receiver.next_timer(), node.rig.transports.scheduler.next_timer()});
    }
    if (next == kNever) return judge_.at_rest(with_room_);
    now_ = std::max(now_ + 1ms, next);
  }
}

// In any order, so that each tag has to get past the backlog of the others.
void World::receive_the_rest() {
  std::vector<const Call*> left;
  for (const Call& call : judge_.calls) {
    if (call.kind() == TransferKind::kSend && !call.received) left.push_back(&call);
  }
  while (!left.empty()) {
    std::swap(dice_.among(left), left.back());
    const Call& send = *left.back();
    left.pop_back();
    post_receive(nodes_[send.peer], send.node, send.transfer->tag, false);
    if (left.empty() || dice_.one_in(8)) settle();
  }
}

// ---- The applications ----

void World::send(Node& node) {
  const int to = dice_.below(nodes_.size());
  if (node.rig.closing || !reach(node, node.members[to])) return;
  // Memory that has been sent before is still registered, so its lease can be granted unasked.
  const auto earlier = std::ranges::find_if(judge_.calls, [&](const Call& call) {
    return call.node == node.number && call.ended && call.batch && call.batch->is_kept();
  });
  Batch* warm = earlier == judge_.calls.end() ? nullptr : &*earlier->batch;
  Call& call = new_call(node, to, !warm);
  if (warm) call.batch.emplace(std::move(*warm)).use_again();
  call.batch->fill(call.serial);
  call.link = node.members[to]->links.front()->id;
  call.offered = !std::ranges::all_of(call.batch->form, &Batch::Tensor::inlined);
  started(call, node.rig.send(node.members[to], dice_.among(tags_), call.batch->payload()));
}

void World::receive(Node& node) {
  const int source = dice_.one_in(2) ? kAnyone : dice_.below(nodes_.size());
  const bool with_into = dice_.one_in(2);
  post_receive(node, source, dice_.among(tags_), with_into);
}

void World::post_receive(Node& node, int source, const std::string& tag, bool with_into) {
  if (node.rig.closing) return;
  const PeerPtr peer = source == kAnyone ? nullptr : node.members[source];
  if (peer && !node.rig.receiver.has_message(tag, *peer)) reach(node, peer);
  Call& call = new_call(node, source, with_into);
  started(call, node.rig.receive(peer, tag, with_into ? call.batch->payload() : Payload{}));
  call.transfer->in_doubt = put_back_odds_ && dice_.one_in(2);
}

void World::publish(Node& node) {
  if (node.rig.closing) return;
  Publication& publication = publications_.emplace_back(node.number, ++last_serial_,
                                                        Batch(dice_.among(forms_), dice_, odds_));
  publication.batch.fill(publication.serial);
  publication.ticket = node.rig.publish(publication.batch.payload());
  tell(node, "publishes #", publication.serial);
}

void World::fetch(Node& node) {
  if (node.rig.closing || publications_.empty()) return;
  const Publication& publication = some_publication();
  if (publication.released && !dice_.one_in(8)) return;
  const PeerPtr& owner = node.owners[publication.owner];
  if (!reach(node, owner)) return;
  Call& call = new_call(node, publication.owner, dice_.one_in(2));
  call.publication = &publication;
  call.too_late = publication.released;
  started(call, node.rig.fetch(owner, publication.ticket,
                               call.batch ? call.batch->payload() : Payload{}));
}

void World::release(Node&) {
  if (publications_.empty()) return;
  Publication& publication = some_publication();
  Node& owner = nodes_[publication.owner];
  tell(owner, "releases #", publication.serial);
  publication.expired |= !owner.rig.closing;
  owner.rig.release(publication.ticket.publication);
  copy_to_blocks(publication);
}

// Mostly the newest, so that fetches and releases meet.
Publication& World::some_publication() {
  return dice_.one_in(4) ? dice_.among(publications_) : publications_.back();
}

void World::copy_to_blocks(Publication& publication) {
  publication.released = true;
  publication.batch.copy_to_blocks();
  publication.batch.let_go();
}

void World::cancel(Node& node) {
  if (node.calls.empty()) return;
  const Call& call = *dice_.among(node.calls).second;
  tell(node, "cancels ", call);
  node.rig.cancel(call.transfer, dice_.pick({ErrorCode::kCancelled, ErrorCode::kTimeout}));
}

void World::resize(Node& node) {
  auto shrink = [&](Batch& batch, uint64_t serial) {
    tell(node, "resizes a tensor of #", serial);
    batch.lose_memory(dice_.below(batch.form.size()), !has_transports_);
  };
  if (!publications_.empty() && dice_.one_in(4)) {
    Publication& publication = some_publication();
    if (!publication.released) shrink(publication.batch, publication.serial);
  } else if (!node.calls.empty()) {
    Call& call = *dice_.among(node.calls).second;
    if (call.batch) shrink(*call.batch, call.serial);
  }
}

void World::close(Node& node) {
  if (!judge_.closed.insert(node.number).second) return;
  tell(node, "closes");
  fabric_.leases_may_expire = true;
  node.rig.begin_closing();
  for (Publication& publication : publications_) {
    if (publication.owner == node.number) copy_to_blocks(publication);
  }
}

Call& World::new_call(Node& node, int peer, bool with_batch) {
  Call& call = judge_.calls.emplace_back(++last_serial_, node.number, peer);
  if (with_batch) call.batch.emplace(dice_.among(forms_), dice_, odds_);
  return call;
}

void World::started(Call& call, TransferPtr transfer) {
  Node& node = nodes_[call.node];
  call.transfer = std::move(transfer);
  node.calls.emplace(call.transfer->id, &call);
  tell(node, "starts ", call, ", peer ", call.peer, ", tag '", call.transfer->tag, "', tensors ",
       call.batch ? call.batch->form.size() : 0);
  collect(node);
}

// ---- The faults ----

// What it has written can still be read, and what it has only queued cannot.
void World::die(Node& node) {
  close(node);
  if (judge_.dead.insert(node.number).second) tell(node, "dies");
  node.rig.hang_up();
}

// Each side finds out by itself, and may dial again before the other has.
void World::cut(Node& node) {
  if (node.rig.links.empty()) return;
  const uint64_t link = dice_.among(node.rig.links).first;
  tell(node, "link ", link, " is cut");
  fabric_.leases_may_expire = true;
  Connection& connection = connections_[link / 2];
  for (Pipe& pipe : connection.pipes) pipe.cut(dice_);
  const auto [a, b] = connection.nodes;
  judge_.cut_links.insert({link, link ^ 1});
  judge_.cut_between.insert({{a, b}, {b, a}});
}

void World::delay(Node& node) {
  if (node.rig.links.empty()) return;
  const uint64_t link = dice_.among(node.rig.links).first;
  dice_.among(connections_[link / 2].pipes).delayed = dice_.one_in(4);
}

void World::doze(Node& node) { node.asleep = dice_.one_in(3); }

// As when both sides dial at once.
void World::dial_again(Node& node) {
  const PeerPtr& peer = dice_.among(node.members);
  if (!node.rig.closing && !judge_.dead.contains(peer->address.port)) connect(node, peer);
}

// ---- The machinery ----

void World::work(Node& node) {
  if (node.asleep) return;
  const uint64_t part = dice_.below(has_transports_ ? 20 : 11);
  if (part == 0) {
    node.rig.copier.work(dice_.one_in(2));
  } else if (part == 1) {
    step_inbox(node);
  } else if (part < 11) {
    if (!node.rig.links.empty()) step_link(node, dice_.among(node.rig.links).first, part < 7);
  } else if (part < 14) {
    step_tasks(node);
  } else if (part < 16) {
    step_request(node);
  } else if (part < 18) {
    node.rig.platform.service->run_one(now_);
  } else {
    fabric_.step();
  }
}

void World::hurry(Node&) {
  for (uint64_t rounds = dice_.up_to(16); rounds > 0; --rounds) {
    step_all();
    now_ += 100us;
  }
}

// A trial may time out, and a bounce buffer be recalled.
void World::pass_time(Node&) {
  now_ += 1ms * dice_.up_to(2000);
  fabric_.leases_may_expire |= now_ > storm_start_ + 4s;
}

// Dials if need be. False if the peer is dead.
bool World::reach(Node& node, const PeerPtr& peer) {
  if (!peer->links.empty()) return true;
  if (judge_.dead.contains(peer->address.port)) {
    node.rig.lose(peer, Error(ErrorCode::kPeerLost, "nothing listens there"));
    return false;
  }
  connect(node, peer);
  return true;
}

void World::connect(Node& dialer, const PeerPtr& peer) {
  Node& acceptor = nodes_[peer->address.port];
  const uint64_t link = 2 * connections_.size();
  auto& [there, back] = connections_.emplace_back(std::array{dialer.number, acceptor.number}).pipes;
  const Rig::Wiring wiring{dice_.pick({Route::kShm, Route::kTcp}), !dice_.one_in(4),
                           !preferences_.backends().empty()};
  const bool member = peer->role == Peer::Role::kMember;
  dialer.rig.connect(link, peer, acceptor.number, wiring,
                     std::make_unique<Socket>(weather_, back, there));
  acceptor.rig.connect(link + 1, member ? acceptor.members[dialer.number] : nullptr, dialer.number,
                       wiring, std::make_unique<Socket>(weather_, there, back));
  tell(dialer, "link ", link, " to node ", acceptor.number, " is ", name_of(wiring.route),
       member ? "" : ", for fetches");
}

bool World::step_link(Node& node, uint64_t id, bool reading) {
  const auto found = node.rig.links.find(id);
  if (found == node.rig.links.end()) return false;
  Link& link = *found->second;
  node.rig.set_time(now_);
  bool worked = true;
  try {
    worked = reading ? link.read() : link.sender.has_output() && link.write();
    if (worked) tell(node, reading ? "reads" : "writes", " link ", id);
  } catch (const Error& error) {
    tell(node, "drops link ", id, ": ", error.what());
    check(error.what() == Socket::kEnded || judge_.cut_links.contains(id),
          "an honest peer is turned away: ", error.what());
    node.rig.drop(link, error);
  }
  collect(node);
  return worked;
}

bool World::step_inbox(Node& node) {
  node.rig.set_time(now_);
  const bool worked = node.rig.receiver.poll();
  if (worked) tell(node, "moves on from a copy, or pulls early");
  collect(node);
  return worked;
}

bool World::step_tasks(Node& node) {
  node.rig.set_time(now_);
  const bool worked = node.rig.transports.run();
  if (worked) tell(node, "runs its tasks");
  collect(node);
  return worked;
}

bool World::step_request(Node& node) {
  node.rig.set_time(now_);
  return node.rig.progress();
}

// Gives every part one turn.
bool World::step_all() {
  bool worked = fabric_.step();
  for (Node& node : nodes_) {
    worked |= node.rig.copier.work();
    worked |= step_request(node);
    worked |= step_inbox(node);
    for (auto link = node.rig.links.begin(); link != node.rig.links.end();) {
      const uint64_t id = (link++)->first;
      worked |= step_link(node, id, true);
      worked |= step_link(node, id, false);
    }
    worked |= step_tasks(node);
    worked |= node.rig.transports.scheduler.has_ready_tasks();
  }
  // These come last, since any of the steps above may post a slow call.
  for (Node& node : nodes_) worked |= node.rig.platform.service->run_one(now_);
  return worked;
}

// Transfers that have ended are collected in posting order. One step may end several receives of a
// lane, so a message may be put back when later ones have been delivered.
void World::collect(Node& node) {
  Rig& rig = node.rig;
  for (const Event& event : rig.transfers.event_log.take_new_events())
    tell(node, "logs: ", event.text);
  judge_.routes_may_run_out =
      needs_transports_ && (fabric_.has_failed || fabric_.leases_may_expire);
  for (std::vector<uint64_t>& ended = rig.transfers.unclaimed; !ended.empty();) {
    const uint64_t id = *std::ranges::min_element(ended);
    std::erase(ended, id);
    check(node.calls.contains(id), "promise 2: a transfer ends twice");
    Call& call = *node.calls[id];
    if (!call.transfer->done) continue;  // an earlier receive has taken its message
    if (call.kind() == TransferKind::kReceive) {
      if (!call.transfer->error && dice_.one_in(put_back_odds_) && rig.put_back(*call.transfer)) {
        judge_.any_put_back = true;
        ++tally_["messages were put back"];
      } else if (rig.match_again_if_it_overtakes(call.transfer)) {
        tell(node, call, " is matched again");
        ++tally_["receives were matched again"];
        if (!call.transfer->cancellation) continue;
      }
      rig.receiver.collect(*call.transfer);
    }
    node.calls.erase(id);
    on_collected(node, call);
  }
}

void World::on_collected(Node& node, Call& call) {
  constexpr std::array kKindNames = {"sends", "receives", "fetches"};
  const std::optional<Error>& error = call.transfer->error;
  tell(node, call, error ? " fails: " : " succeeds", error ? error->what() : "");
  judge_.on_end(call);
  call.transfer->payload.clear();
  if (call.transfer->match) call.transfer->match->finish();
  const bool reusable = call.kind() == TransferKind::kSend && !error && !call.batch->lost_memory;
  if (call.batch && !(reusable && dice_.one_in(2))) call.batch->let_go();
  if (!call.transfer->bytes_by_route.backends.empty())
    ++tally_["transfers went through a transport"];
  ++tally_[std::string(kKindNames[size_t(call.kind())]) + (error ? " failed" : " succeeded")];
}

}  // namespace tx::test
