// One run of the deterministic simulation: two or three endpoints, whose settings, calls, faults
// and scheduling all follow from one seed.
//
// A run has two phases. The fault phase takes random actions: calls, injected faults, and single
// steps of one component, so that any component may be delayed for any length of time. In the
// recovery phase the faults stop. Every call that can end must then end, and every message that was
// not lost to a fault must arrive. Single-threaded.
#pragma once

#include "simulation/checker.h"
#include "simulation/fake_socket.h"

namespace tx::test {

class Simulator {
 public:
  using OutcomeCounts = std::map<std::string, uint64_t>;

  // The run adds to `outcomes` how its calls ended. With `tracing`, it prints every event.
  Simulator(uint64_t seed, OutcomeCounts& outcomes, bool tracing);
  void run();

 private:
  // An endpoint, and the application that uses it.
  struct Node {
    Node(int number, uint64_t budget, Fabric& fabric, Preferences preferences)
        : number(number), endpoint(number, budget, fabric, std::move(preferences)) {}

    const int number;
    TestEndpoint endpoint;
    std::vector<PeerPtr> members, owners;  // by the peer's node number
    std::map<uint64_t, Call*> calls;       // by the transfer's id
    bool asleep = false;                   // while set, step_random_component() skips this node
  };

  // The two ends of `connections_[n]` are the links with the ids 2n and 2n + 1.
  struct Connection {
    std::array<int, 2> nodes;
    std::array<Pipe, 2> pipes = {};
  };

  // A kind of event in the fault phase. It is chosen in proportion to its weight.
  struct Action {
    void (Simulator::*run)(Node&);
    uint64_t weight;
    bool starts_a_call = false;
  };

  // The applications' calls.
  void send(Node& node);
  void receive(Node& node);
  void publish(Node& node);
  void raise_watermark(Node& node);
  void fetch(Node& node);
  void write(Node& node);
  void release(Node& node);
  void cancel(Node& node);
  void resize(Node& node);
  void close(Node& node);
  Call& new_call(Node& node, int peer, bool with_value, bool is_into = true);
  void post_receive(Node& node, const std::vector<int>& sources, const std::string& tag,
                    bool with_into);
  void on_started(Call& call, TransferPtr transfer);
  Publication& pick_publication();
  void on_released(Publication& publication);
  void reuse_released_memory();

  // Injected faults.
  void die(Node& node);
  void cut(Node& node);
  void disturb_data_connection(Node&);
  void trim(Node& node);
  void delay(Node& node);
  void sleep_or_wake(Node& node);
  void dial_again(Node& node);

  // Scheduling and connections. Each `bool step_...()` returns whether it did any work.
  void step_random_component(Node& node);
  void run_rounds(Node&);
  void pass_time(Node&);
  bool ensure_link(Node& node, const PeerPtr& peer);
  void connect(Node& dialer, const PeerPtr& peer);
  bool step_data_dials();
  bool step_link(Node& node, uint64_t link, bool reading);
  bool step_receiver(Node& node);
  bool step_tasks(Node& node);
  bool step_request(Node& node);
  bool step_all();
  uint64_t next_to_collect(const Node& node) const;
  void collect(Node& node);
  void on_collected(Node& node, Call& call);

  // The setup and the phases of a run.
  void choose_transports();
  void warm_up();
  void run_fault_phase();
  void run_random_action();
  void run_until_idle();
  void receive_remaining();
  void check_for_leaks();

  template <class... Parts>
  void trace(const Node& node, const Parts&... parts) const {
    if (tracing_) ((std::cerr << "node " << node.number << ": ") << ... << parts) << '\n';
  }

  Random random_;
  OutcomeCounts& outcomes_;
  const bool tracing_;

  size_t longest_row_;
  Network network_;
  std::vector<CheckedValue::Schema> schemas_;
  std::vector<std::string> tags_;
  std::vector<Action> actions_;
  Fabric fabric_{random_};
  Preferences preferences_;
  CheckedValue::Odds odds_;
  uint64_t put_back_odds_ = 0, any_tag_odds_ = 0, list_odds_ = 0;
  // Whether the run has a backend or GPU tensors, and whether some transfer cannot fall back on
  // plain frames over the link.
  bool has_transports_ = false, needs_transports_ = false;

  Checker checker_;
  uint64_t last_serial_ = 0;
  Time now_ = Time() + 1s, fault_phase_start_ = now_;
  std::deque<Publication> publications_;
  std::deque<Connection> connections_;
  std::deque<std::array<Pipe, 2>> data_pipes_;
  std::deque<uint64_t> data_dials_;      // the dialler's link, for each that is under way
  std::vector<Publication*> releasing_;  // their releases have not returned yet
  std::deque<Node> nodes_;
};

}  // namespace tx::test
