#include "simulation/simulator.h"

#include "protocol/selection.h"

namespace tx::test {
namespace {

constexpr size_t kActionsAfterLastCall = 600;
constexpr size_t kMostRounds = 100'000;  // in one call of run_until_idle()

}  // namespace

// Each seed leaves out some kinds of action and has many of others (swarm testing), which finds
// more bugs than an even mix. Most seeds use small tensors, which are quick and reach the same
// states.
Simulator::Simulator(uint64_t seed, OutcomeCounts& outcomes, bool tracing)
    : random_(seed),
      outcomes_(outcomes),
      tracing_(tracing),
      longest_row_(random_.one_in(16)
                       ? CheckedValue::kLongestRow
                       : random_.pick<size_t>({64, 64, 4 * KiB, 16 * KiB, 128 * KiB})),
      network_{random_, longest_row_ * random_.pick({1, 4, 64}), random_.pick({0u, 3u, 10u}),
               random_.pick({0u, 2u, 8u})} {
  choose_transports();
  set_deleters({.plain = CheckedValue::free_hookable});
  CheckedValue::on_free = [this](uintptr_t address) {
    check(!fabric_.is_registered(address),
          "memory lifetime: memory is freed while it is registered");
  };
  fabric_.on_source_read = [this](uintptr_t address) {
    checker_.on_source_read(address, fabric_.leases_may_expire);
  };
  on_direct_copy = [this](pid_t process, const iovec& to, const iovec& from) {
    if (checker_.dead.contains(process)) return ESRCH;
    if (!is_mapped(from.iov_base, from.iov_len)) return EFAULT;
    if (random_.one_in(50)) return fabric_.has_failed = true, random_.pick({EPERM, EFAULT});
    read_remotely(to.iov_base, from.iov_base, to.iov_len);
    return 0;
  };

  // Each schema has a different number of tensors, so a value never fits the `into` of another
  // schema.
  for (size_t tensors = 1 + random_.below(2);
       schemas_.empty() || (tensors < 4 && random_.one_in(2));) {
    const bool all_inline = random_.one_in(4);
    for (CheckedValue::Tensor& tensor : schemas_.emplace_back(tensors++)) {
      tensor = {1 + random_.below(longest_row_), all_inline || random_.one_in(5)};
    }
    // A twin is long enough that the pattern of a different one does differ.
    if (CheckedValue::Schema& schema = schemas_.back(); schema.size() > 1 && random_.one_in(2)) {
      using Twin = CheckedValue::Tensor::Twin;
      size_t& row_size = schema[schema.size() - 2].row_size;
      schema.back().row_size = row_size = std::max<size_t>(row_size, 8);
      schema.back().twin = random_.one_in(4) ? Twin::kDifferent : Twin::kEqual;
    }
  }
  for (char tag = 'a', last = 'a' + random_.below(3); tag <= last; ++tag) tags_.push_back({tag});
  if (random_.one_in(4)) tags_.emplace_back(kLibraryTag);
  any_tag_odds_ = random_.pick({0, 0, 1, 2, 2, 4});
  list_odds_ = random_.pick({0, 1, 3});

  const int count = 2 + random_.below(2);
  for (int number = 0; number < count; ++number) {
    const auto budget = random_.pick<uint64_t>({0, 16 * longest_row_, 1024 * MiB});
    if (budget == 1024 * MiB) checker_.with_ample_budget.insert(number);
    Node& node = nodes_.emplace_back(number, budget, fabric_, preferences_);
    // The Matcher orders peers by address. Keeping them in one array makes that order
    // deterministic.
    auto peers = std::make_shared<std::vector<Peer>>();
    // A writer's identity is derived from its key and the owner's address. The fake getrandom gives
    // every node the same key, so each one knows the others by a host name of its own.
    for (int i = 0; i < 2 * count; ++i) {
      peers->emplace_back(i < count ? Peer::Role::kMember : Peer::Role::kPublisher,
                          Address{concat("from", number), uint16_t(i % count), {}});
    }
    for (int i = 0; i < 2 * count; ++i) {
      (i < count ? node.members : node.owners).emplace_back(peers, &(*peers)[i]);
    }
  }

  auto sometimes = [&](uint64_t weight) { return weight * random_.pick({0, 1, 3}); };
  actions_ = {{&Simulator::step_random_component, random_.pick({200u, 600u, 2000u})},
              {&Simulator::send, random_.pick({3u, 30u, 60u, 100u}), true},
              {&Simulator::receive, random_.pick({3u, 30u, 80u}), true},
              {&Simulator::publish, random_.pick({2u, 10u}), true},
              {&Simulator::raise_watermark, random_.pick({2u, 20u})},
              {&Simulator::fetch, sometimes(12), true},
              {&Simulator::write, sometimes(12), true},
              {&Simulator::release, sometimes(6)},
              {&Simulator::disturb_data_connection, sometimes(5)},
              {&Simulator::trim, sometimes(5)},
              {&Simulator::cancel, sometimes(15)},
              {&Simulator::resize, sometimes(3)},
              {&Simulator::pass_time, sometimes(10)},
              {&Simulator::delay, random_.pick({3u, 30u})},
              {&Simulator::sleep_or_wake, sometimes(5)},
              {&Simulator::dial_again, sometimes(1)},
              {&Simulator::cut, sometimes(3)},
              {&Simulator::close, random_.one_in(6)},
              {&Simulator::die, random_.one_in(4)}};
  if (random_.one_in(4)) {  // this run concentrates on publications, which are otherwise rare
    actions_.insert(actions_.end(), {{&Simulator::publish, 60, true},
                                     {&Simulator::raise_watermark, 60},
                                     {&Simulator::fetch, 160, true},
                                     {&Simulator::write, 160, true},
                                     {&Simulator::release, 40}});
    actions_.front().weight *= 4;
  }
  // A route takes many round trips to open, which single steps would seldom get through.
  if (has_transports_) actions_.push_back({&Simulator::run_rounds, random_.pick({10u, 50u, 200u})});
}

void Simulator::choose_transports() {
  using Mode = tx::Connection::Mode;
  const size_t small = std::max(longest_row_, 8 * KiB);
  for (const char* route : {"first", "second"}) {
    if (random_.one_in(2)) continue;
    const Mode mode =
        random_.pick({Mode::kRead, Mode::kReadByKey, Mode::kReadByKey, Mode::kReadByKey,
                      Mode::kPush, Mode::kLossyPush, Mode::kMatchedPush});
    const bool keyless = mode != Mode::kReadByKey;
    fabric_.routes[route] = {
        .mode = mode,
        .host = keyless && random_.one_in(2) ? Access::kDirect : Access::kRegistered,
        .gpu = keyless && random_.one_in(2) ? Access::kDirect : Access::kNone,
        .chunk_size = random_.pick({small, SIZE_MAX}),
        .shortest_run = random_.pick<size_t>({1, SIZE_MAX}),
        .batch_size = random_.pick({small, 64 * MiB}),
        .batches_in_flight = 1 + random_.below(3),
        .rdma_devices = random_.pick<size_t>({0, 1, 1, 2}),
        .can_fall_back_to_push = !keyless && random_.one_in(2),
        .polled = random_.one_in(2)};
    preferences_.host.push_back(route);
  }
  odds_ = {random_.pick({0u, 0u, 0u, 3u}), random_.pick({0u, 1u, 1u, 2u})};
  const bool has_backend = !preferences_.host.empty(),
             falls_back = !has_backend || random_.one_in(2);
  if (falls_back) preferences_.host.insert(preferences_.host.end(), {"shm", "tcp"});
  has_transports_ = has_backend || odds_.on_gpu;
  needs_transports_ = !falls_back || odds_.on_gpu;
  fabric_.bounce_size = random_.pick({2 * small, 8 * small});
  fabric_.failure_odds = random_.pick({0, 0, 20, 100});
  fabric_.slow_odds = random_.pick({0, 3, 8});
  fabric_.host_cache.set_limit(random_.pick({32 * small, 1024 * MiB, 1024 * MiB}));
}

void Simulator::run() {
  // In half of the runs with transports, messages open the routes before the fault phase starts.
  if (has_transports_ && random_.one_in(2)) warm_up();
  put_back_odds_ = random_.pick({0, 2, 5});
  run_fault_phase();
  put_back_odds_ = 0;
  network_.stall_odds = fabric_.failure_odds = fabric_.slow_odds = 0;
  for (Connection& connection : connections_) {
    for (Pipe& pipe : connection.pipes) pipe.delayed = false;
  }
  for (auto& pipes : data_pipes_) pipes[0].delayed = pipes[1].delayed = false;
  run_until_idle();
  receive_remaining();
  for (Call& call : checker_.calls)
    nodes_[call.node].endpoint.cancel(call.transfer, ErrorCode::kCancelled);
  run_until_idle();
  for (const Node& node : nodes_) node.endpoint.check_empty();
  checker_.check_final();
  outcomes_["writes were found in place"] += checker_.checked_writes;
  check_for_leaks();
}

void Simulator::check_for_leaks() {
  for (Publication& publication : publications_) {
    nodes_[publication.owner].endpoint.release(publication.ticket.publication);
    on_released(publication);
  }
  for (Call& call : checker_.calls) {
    if (call.value) call.value->drop_reference();
  }
  run_until_idle();
  // The links are still open, so a leaked lease has not been hidden by the close of its link.
  for (const Call& call : checker_.calls) {
    check(!call.value || call.value->is_freed(), "a lease on ", call, " is leaked");
  }
  for (const Publication& publication : publications_) {
    check(publication.value.is_freed(), "a lease on #", publication.serial, " is leaked");
  }
  const RegistrationCounters& counters = *fabric_.counters;
  check(odds_.on_gpu || counters.bounce_bytes <= 2 * fabric_.live_transports * fabric_.bounce_size,
        "an idle bounce pool keeps more than one buffer");
  outcomes_["registrations were reused"] += counters.hits;
  outcomes_["registrations were evicted"] += counters.evictions;

  for (Node& node : nodes_) die(node);
  run_until_idle();
  for (Node& node : nodes_) {
    check(node.endpoint.transports.stopped(), "no hang: a closed endpoint's transports never stop");
  }
  fabric_.check_empty();
}

void Simulator::warm_up() {
  const uint64_t slow_odds = std::exchange(fabric_.slow_odds, 0);
  const uint64_t stall_odds = std::exchange(network_.stall_odds, 0);
  for (Node& node : nodes_) {
    send(node);
    send(node);
  }
  receive_remaining();
  fabric_.slow_odds = slow_odds;
  network_.stall_odds = stall_odds;
  fault_phase_start_ = now_;
}

void Simulator::run_fault_phase() {
  const size_t calls = last_serial_ + (longest_row_ > 16 * KiB ? 16 : 100);
  while (last_serial_ < calls && checker_.closed.size() < nodes_.size()) run_random_action();
  // Keep going with no new calls, so that the last calls are exposed to faults too.
  std::erase_if(actions_, [](const Action& action) { return action.starts_a_call; });
  for (size_t left = kActionsAfterLastCall; left > 0; --left) run_random_action();
}

void Simulator::run_random_action() {
  uint64_t total = 0;
  for (const Action& action : actions_) total += action.weight;
  const Action* action = actions_.data();
  for (uint64_t draw = random_.below(total); draw >= action->weight; ++action)
    draw -= action->weight;
  Node& node = random_.pick_from(nodes_);
  (this->*action->run)(node);
  collect(node);
}

// Steps every component, and advances the clock to each timer, until nothing is left to do.
void Simulator::run_until_idle() {
  if (tracing_) std::cerr << "running until idle\n";
  for (size_t round = 0;; ++round) {
    check(round < kMostRounds, "no hang: the endpoints never become idle");
    if (step_all()) continue;
    Time next = kNever;
    for (const Node& node : nodes_) {
      next = std::min({next, node.endpoint.receiver.next_timer(),
                       node.endpoint.transports.scheduler.next_timer()});
    }
    if (next == kNever) {
      check(releasing_.empty(), "no hang: a release never returns");
      return checker_.check_idle();
    }
    now_ = std::max(now_ + 1ms, next);
  }
}

// Posts a receive for each message that has not been received. The order is random, so that each
// tag has to get past the backlog of the other tags.
void Simulator::receive_remaining() {
  std::vector<const Call*> left;
  for (const Call& call : checker_.calls) {
    if (call.kind() == TransferKind::kSend && !call.received) left.push_back(&call);
  }
  while (!left.empty()) {
    std::swap(random_.pick_from(left), left.back());
    const Call& send = *left.back();
    left.pop_back();
    post_receive(nodes_[send.peer], {send.node}, send.transfer->tag, false);
    if (left.empty() || random_.one_in(8)) run_until_idle();
  }
}

// ---- The applications' calls ----

void Simulator::send(Node& node) {
  const int to = random_.below(nodes_.size());
  if (node.endpoint.closing || !ensure_link(node, node.members[to])) return;
  // Reuse the memory of an earlier send if there is any. It is still registered, so the owner can
  // grant its lease without a request.
  const auto earlier = std::ranges::find_if(checker_.calls, [&](const Call& call) {
    return call.node == node.number && call.ended && call.value && call.value->has_reference();
  });
  CheckedValue* warm = earlier == checker_.calls.end() ? nullptr : &*earlier->value;
  Call& call = new_call(node, to, !warm, false);
  if (warm) call.value.emplace(std::move(*warm)).unpoison();
  call.value->fill(call.serial);
  call.link = node.members[to]->links.front()->id;
  call.offered = !std::ranges::all_of(call.value->schema, &CheckedValue::Tensor::inlined);
  on_started(call,
             node.endpoint.send(node.members[to], random_.pick_from(tags_), call.value->payload()));
}

void Simulator::receive(Node& node) {
  std::vector<int> sources(random_.one_in(list_odds_) ? 2 + random_.below(2) : random_.below(2));
  for (int& source : sources) source = random_.below(nodes_.size());
  const bool with_into = random_.one_in(2), any_tag = random_.one_in(any_tag_odds_);
  post_receive(node, sources, any_tag ? std::string(kAnyTag) : random_.pick_from(tags_), with_into);
}

void Simulator::post_receive(Node& node, const std::vector<int>& sources, const std::string& tag,
                             bool with_into) {
  if (node.endpoint.closing) return;
  std::vector<PeerPtr> peers;
  for (int source : sources) {
    const PeerPtr& peer = peers.emplace_back(node.members[source]);
    if (!node.endpoint.receiver.has_message(tag, *peer)) ensure_link(node, peer);
  }
  Call& call = new_call(node, sources.size() == 1 ? sources.front() : kAnySource, with_into);
  if (sources.size() > 1) call.members = sources;
  on_started(call,
             node.endpoint.receive(peers, tag, with_into ? call.value->payload() : Payload{}));
  call.transfer->collection_in_doubt = put_back_odds_ && random_.one_in(2);
}

void Simulator::publish(Node& node) {
  if (node.endpoint.closing) return;
  Publication& publication = publications_.emplace_back(
      node.number, ++last_serial_, CheckedValue(random_.pick_from(schemas_), random_, odds_),
      random_.one_in(2));
  publication.filled = publication.writable || !random_.one_in(3);
  publication.value.fill(publication.filled ? publication.serial : ++last_serial_);
  publication.ticket = node.endpoint.publish(publication.value.payload(), publication.writable);
  trace(node, "publishes #", publication.serial);
}

void Simulator::raise_watermark(Node&) {
  if (publications_.empty()) return;
  Publication& publication = pick_publication();
  if (publication.filled || publication.released || publication.value.resized) return;
  Node& owner = nodes_[publication.owner];
  trace(owner, "fills #", publication.serial);
  publication.value.fill(publication.serial);
  publication.filled = true;
  owner.endpoint.raise_watermark(publication.ticket.publication, 1);
}

void Simulator::fetch(Node& node) {
  if (node.endpoint.closing || publications_.empty()) return;
  const Publication& publication = pick_publication();
  if (publication.writable || (publication.released && !random_.one_in(8))) return;
  const PeerPtr& owner = node.owners[publication.owner];
  if (!ensure_link(node, owner)) return;
  Call& call = new_call(node, publication.owner, random_.one_in(2));
  call.publication = &publication;
  call.already_released = publication.released;
  const bool names_watermark = !publication.filled || random_.one_in(4);
  on_started(call, node.endpoint.fetch(owner, publication.ticket,
                                       call.value ? call.value->payload() : Payload{},
                                       names_watermark ? request_after(!publication.filled) : ""));
}

void Simulator::write(Node& node) {
  if (node.endpoint.closing || publications_.empty()) return;
  const Publication& publication = pick_publication();
  if ((publication.released || !publication.writable) && !random_.one_in(8)) return;
  const PeerPtr& owner = node.owners[publication.owner];
  if (!ensure_link(node, owner)) return;
  Call& call = new_call(node, publication.owner, false);
  call.value.emplace(random_.one_in(8) ? random_.pick_from(schemas_) : publication.value.schema,
                     random_, odds_);
  call.value->fill(call.serial);
  call.publication = &publication;
  call.already_released = publication.released;
  on_started(call, node.endpoint.write(owner, publication.ticket, call.value->payload()));
}

void Simulator::release(Node&) {
  if (publications_.empty()) return;
  Publication& publication = pick_publication();
  Node& owner = nodes_[publication.owner];
  trace(owner, "releases #", publication.serial);
  publication.expired |= !owner.endpoint.closing;
  owner.endpoint.release(publication.ticket.publication);
  on_released(publication);
  if (has_transports_) return;
  // With no backend's read to wait for, a release needs nothing of its writers.
  while (owner.endpoint.copier.work() || step_receiver(owner) || step_tasks(owner)) continue;
  check(publication.reused, "no hang: a release waits for a writer");
}

// Usually picks the newest publication, so that fetches race with releases.
Publication& Simulator::pick_publication() {
  return random_.one_in(4) ? random_.pick_from(publications_) : publications_.back();
}

void Simulator::on_released(Publication& publication) {
  if (!std::exchange(publication.released, true)) releasing_.push_back(&publication);
  reuse_released_memory();
}

// A release returns once its publication has no writes. Any later byte lands in poisoned memory.
void Simulator::reuse_released_memory() {
  std::erase_if(releasing_, [&](Publication* publication) {
    if (nodes_[publication->owner].endpoint.writes.has_writes_to(publication->ticket.publication)) {
      return false;
    }
    publication->value.poison();
    publication->value.drop_reference();
    return publication->reused = true;
  });
}

void Simulator::cancel(Node& node) {
  if (node.calls.empty()) return;
  const Call& call = *random_.pick_from(node.calls).second;
  trace(node, "cancels ", call);
  node.endpoint.cancel(call.transfer, random_.pick({ErrorCode::kCancelled, ErrorCode::kTimeout}));
}

void Simulator::resize(Node& node) {
  auto shrink = [&](CheckedValue& value, uint64_t serial) {
    trace(node, "resizes a tensor of #", serial);
    value.resize_to_zero(random_.below(value.tensor_count()), !has_transports_);
  };
  if (!publications_.empty() && random_.one_in(4)) {
    Publication& publication = pick_publication();
    if (!publication.released) shrink(publication.value, publication.serial);
  } else if (!node.calls.empty()) {
    Call& call = *random_.pick_from(node.calls).second;
    if (call.value) shrink(*call.value, call.serial);
  }
}

void Simulator::close(Node& node) {
  if (!checker_.closed.insert(node.number).second) return;
  trace(node, "closes");
  fabric_.leases_may_expire = true;
  node.endpoint.begin_closing();
  for (Publication& publication : publications_) {
    if (publication.owner == node.number) on_released(publication);
  }
}

Call& Simulator::new_call(Node& node, int peer, bool with_value, bool is_into) {
  Call& call = checker_.calls.emplace_back(++last_serial_, node.number, peer);
  const bool may_tie = is_into && random_.one_in(2);
  if (with_value) call.value.emplace(random_.pick_from(schemas_), random_, odds_, may_tie);
  return call;
}

void Simulator::on_started(Call& call, TransferPtr transfer) {
  Node& node = nodes_[call.node];
  call.transfer = std::move(transfer);
  node.calls.emplace(call.transfer->id, &call);
  trace(node, "starts ", call, ", peer ", call.peer, ", tag '", call.transfer->tag, "', tensors ",
        call.value ? call.value->schema.size() : 0);
  collect(node);
}

// ---- Injected faults ----

// Peers can still read what the node has written to its links. What it has only queued is lost.
void Simulator::die(Node& node) {
  close(node);
  if (checker_.dead.insert(node.number).second) trace(node, "dies");
  node.endpoint.close();
}

// Cuts a link. Each side notices on its own, and may dial again before the other side has noticed.
void Simulator::cut(Node& node) {
  if (node.endpoint.links.empty()) return;
  const uint64_t link = random_.pick_from(node.endpoint.links).first;
  trace(node, "link ", link, " is cut");
  fabric_.leases_may_expire = true;
  Connection& connection = connections_[link / 2];
  for (Pipe& pipe : connection.pipes) pipe.cut(random_);
  const auto [a, b] = connection.nodes;
  checker_.cut_links.insert({link, link ^ 1});
  checker_.cut_between.insert({{a, b}, {b, a}});
}

// Cuts a data connection, which may fail only a pushed batch; or holds back one direction of it.
void Simulator::disturb_data_connection(Node&) {
  if (data_pipes_.empty()) return;
  std::array<Pipe, 2>& pipes =
      random_.one_in(2) ? data_pipes_.back() : random_.pick_from(data_pipes_);
  if (random_.one_in(2)) return void(random_.pick_from(pipes).delayed = random_.one_in(2));
  for (Pipe& pipe : pipes) pipe.cut(random_);
  fabric_.has_failed = true;
  ++outcomes_["data connections were cut"];
}

// This closes idle data connections, perhaps as the peer starts to use them.
void Simulator::trim(Node& node) {
  for (const auto& [id, link] : node.endpoint.links) link->trim();
}

// Starts or stops holding back one direction of a link.
void Simulator::delay(Node& node) {
  if (node.endpoint.links.empty()) return;
  const uint64_t link = random_.pick_from(node.endpoint.links).first;
  random_.pick_from(connections_[link / 2].pipes).delayed = random_.one_in(4);
}

void Simulator::sleep_or_wake(Node& node) { node.asleep = random_.one_in(3); }

// Opens another link to a peer, as happens when both sides dial at once.
void Simulator::dial_again(Node& node) {
  const PeerPtr& peer = random_.pick_from(node.members);
  if (!node.endpoint.closing && !checker_.dead.contains(peer->address.port)) connect(node, peer);
}

// ---- Scheduling and connections ----

void Simulator::step_random_component(Node& node) {
  if (node.asleep) return;
  const uint64_t component = random_.below(has_transports_ ? 20 : 11);
  if (random_.one_in(8)) step_data_dials();
  if (component == 0) {
    node.endpoint.copier.work(random_.one_in(2));
  } else if (component == 1) {
    step_receiver(node);
  } else if (component < 11) {
    if (!node.endpoint.links.empty())
      step_link(node, random_.pick_from(node.endpoint.links).first, component < 7);
  } else if (component < 14) {
    step_tasks(node);
  } else if (component < 16) {
    step_request(node);
  } else if (component < 18) {
    node.endpoint.platform.service->run_one(now_);
  } else {
    fabric_.step();
  }
}

void Simulator::run_rounds(Node&) {
  for (uint64_t rounds = random_.log_uniform(16); rounds > 0; --rounds) {
    step_all();
    now_ += 100us;
  }
}

// A jump of the clock may make a connection's trial time out, or an owner reclaim a bounce buffer.
void Simulator::pass_time(Node&) {
  now_ += 1ms * random_.log_uniform(2000);
  fabric_.leases_may_expire |= now_ > fault_phase_start_ + 4s;
}

// Dials the peer if it has no link. Returns false if it has none and is dead.
bool Simulator::ensure_link(Node& node, const PeerPtr& peer) {
  if (!peer->links.empty()) return true;
  if (checker_.dead.contains(peer->address.port)) {
    node.endpoint.mark_lost(peer, Error(ErrorCode::kPeerLost, "nothing listens there"));
    return false;
  }
  connect(node, peer);
  return true;
}

void Simulator::connect(Node& dialer, const PeerPtr& peer) {
  Node& acceptor = nodes_[peer->address.port];
  const uint64_t link = 2 * connections_.size();
  auto& [there, back] = connections_.emplace_back(std::array{dialer.number, acceptor.number}).pipes;
  const TestEndpoint::LinkOptions options{random_.pick({LinkRoute::kShm, LinkRoute::kTcp}),
                                          !random_.one_in(4), !preferences_.backends().empty(),
                                          random_.pick<Duration>({0s, 1ms})};
  const bool member = peer->role == Peer::Role::kMember;
  Link& dialled = dialer.endpoint.connect(link, peer, acceptor.number, options,
                                          std::make_unique<FakeSocket>(network_, back, there));
  Link& accepted = acceptor.endpoint.connect(
      link + 1, member ? acceptor.members[dialer.number] : nullptr, dialer.number, options,
      std::make_unique<FakeSocket>(network_, there, back));
  trace(dialer, "link ", link, " to node ", acceptor.number, " is ", name_of(options.route),
        member ? "" : ", for a ticket");
  if (!dialled.data) return;
  dialled.data->dial = [this, link, &data = *dialled.data](size_t wanted) {
    for (size_t count = data.size() + std::ranges::count(data_dials_, link); count < wanted;
         ++count) {
      data_dials_.push_back(link);
    }
  };
  for (Link* end : {&dialled, &accepted}) {
    if (random_.one_in(2)) end->sender.smallest_zero_copy = longest_row_;
    if (random_.one_in(2)) end->data->largest_on_link = 0;
    end->data->tuner = FlowTuner(random_.below(2));
  }
}

// Ends the oldest dial of a data connection. It may fail, also after the acceptor has taken it.
bool Simulator::step_data_dials() {
  if (data_dials_.empty()) return false;
  const uint64_t link = data_dials_.front(), number = data_pipes_.size() + 1;
  data_dials_.pop_front();
  auto& [there, back] = data_pipes_.emplace_back();
  std::array ends = {std::make_unique<FakeSocket>(network_, back, there),
                     std::make_unique<FakeSocket>(network_, there, back)};
  for (size_t side : {1, 0}) {
    auto& links = nodes_[connections_[link / 2].nodes[side]].endpoint.links;
    if (!links.contains(link + side) || random_.one_in(10)) return fabric_.has_failed = true;
    links[link + side]->data->add(number, number, std::move(ends[side]));
  }
  ++outcomes_["data connections were opened"];
  return true;
}

bool Simulator::step_link(Node& node, uint64_t id, bool reading) {
  const auto found = node.endpoint.links.find(id);
  if (found == node.endpoint.links.end()) return false;
  Link& link = *found->second;
  node.endpoint.set_time(now_);
  bool worked = true;
  try {
    worked = reading ? link.read() : link.write();
    if (worked) trace(node, reading ? "reads" : "writes", " link ", id);
  } catch (const Error& error) {
    trace(node, "drops link ", id, ": ", error.what());
    check(error.what() == FakeSocket::kEnded || checker_.cut_links.contains(id),
          "a link to a correct peer is dropped: ", error.what());
    node.endpoint.drop(link, error);
  }
  collect(node);
  return worked;
}

bool Simulator::step_receiver(Node& node) {
  node.endpoint.set_time(now_);
  const bool worked = node.endpoint.receiver.poll();
  if (worked) trace(node, "handles a finished copy, or pulls an offer early");
  collect(node);
  return worked;
}

bool Simulator::step_tasks(Node& node) {
  node.endpoint.set_time(now_);
  const bool worked = node.endpoint.transports.run();
  if (worked) trace(node, "runs its tasks");
  collect(node);
  return worked;
}

bool Simulator::step_request(Node& node) {
  node.endpoint.set_time(now_);
  return node.endpoint.progress();
}

// Steps every component of every node once.
bool Simulator::step_all() {
  bool worked = fabric_.step();
  worked |= step_data_dials();
  for (Node& node : nodes_) {
    worked |= node.endpoint.copier.work();
    worked |= step_request(node);
    worked |= step_receiver(node);
    for (auto link = node.endpoint.links.begin(); link != node.endpoint.links.end();) {
      const uint64_t id = (link++)->first;
      worked |= step_link(node, id, true);
      worked |= step_link(node, id, false);
    }
    worked |= step_tasks(node);
    worked |= node.endpoint.transports.scheduler.has_ready_tasks();
  }
  // The Services come last, since any of the steps above may post a call to one.
  for (Node& node : nodes_) worked |= node.endpoint.platform.service->run_one(now_);
  return worked;
}

// Returns the earliest transfer that has ended. But a receive with a wildcard may be delayed by a
// message that is then withdrawn, and get a later message of a lane than a later receive has got.
// Those two are collected in the order of their messages.
uint64_t Simulator::next_to_collect(const Node& node) const {
  const std::vector<uint64_t>& ended = node.endpoint.transfers.unclaimed;
  auto delivered = [&](uint64_t id) -> const Transfer* {
    const Transfer* transfer =
        node.calls.contains(id) ? node.calls.at(id)->transfer.get() : nullptr;
    return transfer && transfer->kind == TransferKind::kReceive && transfer->done &&
                   !transfer->error && !(transfer->match && transfer->match->put_back)
               ? transfer
               : nullptr;
  };
  uint64_t next = *std::ranges::min_element(ended);
  for (uint64_t id : ended) {
    const Transfer *first = delivered(next), *other = delivered(id);
    if (first && other && other->peer == first->peer && other->arrival < first->arrival &&
        other->message_tag() == first->message_tag()) {
      next = id;
    }
  }
  return next;
}

// Collects the transfers that have ended, in posting order. One step may end several receives of a
// lane, so a message may be put back after later messages have been delivered.
void Simulator::collect(Node& node) {
  TestEndpoint& endpoint = node.endpoint;
  reuse_released_memory();
  for (const Event& event : endpoint.transfers.event_log.take_new_events())
    trace(node, "logs: ", event.text);
  checker_.routes_may_run_out =
      needs_transports_ && (fabric_.has_failed || fabric_.leases_may_expire);
  for (std::vector<uint64_t>& ended = endpoint.transfers.unclaimed; !ended.empty();) {
    const uint64_t id = next_to_collect(node);
    std::erase(ended, id);
    check(node.calls.contains(id), "order: a transfer ends twice");
    Call& call = *node.calls[id];
    if (!call.transfer->done) continue;  // an earlier receive has taken its message
    if (call.kind() == TransferKind::kReceive) {
      if (!call.transfer->error && random_.one_in(put_back_odds_) &&
          endpoint.put_back(*call.transfer)) {
        checker_.any_put_back = true;
        ++outcomes_["messages were put back"];
      } else if (endpoint.match_again_if_it_overtakes(call.transfer)) {
        trace(node, call, " is matched again");
        ++outcomes_["receives were matched again"];
        if (!call.transfer->cancellation) continue;
      }
      endpoint.receiver.collect(*call.transfer);
    }
    node.calls.erase(id);
    on_collected(node, call);
  }
}

void Simulator::on_collected(Node& node, Call& call) {
  constexpr std::array kKindNames = {"sends", "receives", "fetches", "writes"};
  const std::optional<Error>& error = call.transfer->error;
  trace(node, call, error ? " fails: " : " succeeds", error ? error->what() : "");
  checker_.on_end(call);
  if (!error && call.takes_any_tag()) ++outcomes_["receives for any tag succeeded"];
  if (!error && !call.members.empty()) ++outcomes_["receives from a list succeeded"];
  if (!error && call.value && call.value->tied) ++outcomes_["tied tensors were filled"];
  call.transfer->payload.clear();
  if (call.transfer->match) call.transfer->match->finish();
  const bool reusable = call.kind() == TransferKind::kSend && !error && !call.value->resized;
  if (call.value && !(reusable && random_.one_in(2))) call.value->drop_reference();
  if (!call.transfer->bytes_by_route.transports.empty())
    ++outcomes_["transfers went through a transport"];
  ++outcomes_[std::string(kKindNames[size_t(call.kind())]) + (error ? " failed" : " succeeded")];
}

}  // namespace tx::test
