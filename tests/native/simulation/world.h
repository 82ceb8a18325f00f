// One run: a few endpoints, and a seed that decides what they are like and all that happens.
//
// First comes a storm of calls and faults, in which any part may be left waiting for any time.
// Then the weather clears: all that can end must end, and every message that is due must arrive.
#pragma once

#include "simulation/judge.h"
#include "simulation/wire.h"

namespace tx::test {

class World {
 public:
  using Tally = std::map<std::string, uint64_t>;

  // Counts in `tally` how the calls end. With `trace`, tells all that happens.
  World(uint64_t seed, Tally& tally, bool trace);
  void run();

 private:
  struct Node {
    Node(int number, uint64_t budget, Fabric& fabric, Preferences preferences)
        : number(number), rig(number, budget, fabric, std::move(preferences)) {}

    const int number;
    Rig rig;
    std::vector<PeerPtr> members, owners;  // by number
    std::map<uint64_t, Call*> calls;       // by the transfer's id
    bool asleep = false;
  };

  // Its ends are the links 2n and 2n + 1, where n is its place in `connections_`.
  struct Connection {
    std::array<int, 2> nodes;
    std::array<Pipe, 2> pipes = {};
  };

  struct Move {
    void (World::*make)(Node&);
    uint64_t weight;
    bool starts_a_call = false;
  };

  // The applications.
  void send(Node& node);
  void receive(Node& node);
  void publish(Node& node);
  void fetch(Node& node);
  void release(Node& node);
  void cancel(Node& node);
  void resize(Node& node);
  void close(Node& node);
  Call& new_call(Node& node, int peer, bool with_batch);
  void post_receive(Node& node, int source, const std::string& tag, bool with_into);
  void started(Call& call, TransferPtr transfer);
  Publication& some_publication();
  void copy_to_blocks(Publication& publication);

  // The faults.
  void die(Node& node);
  void cut(Node& node);
  void delay(Node& node);
  void doze(Node& node);
  void dial_again(Node& node);

  // The machinery. Each step returns whether it did anything.
  void work(Node& node);
  void hurry(Node&);
  void pass_time(Node&);
  bool reach(Node& node, const PeerPtr& peer);
  void connect(Node& dialer, const PeerPtr& peer);
  bool step_link(Node& node, uint64_t link, bool reading);
  bool step_inbox(Node& node);
  bool step_tasks(Node& node);
  bool step_request(Node& node);
  bool step_all();
  void collect(Node& node);
  void on_collected(Node& node, Call& call);

  void choose_transports();
  void warm_up();
  void storm();
  void make_a_move();
  void settle();
  void receive_the_rest();
  void check_for_leaks();

  template <class... Parts>
  void tell(const Node& node, const Parts&... parts) const {
    if (trace_) ((std::cerr << "node " << node.number << ": ") << ... << parts) << '\n';
  }

  Dice dice_;
  Tally& tally_;
  const bool trace_;

  size_t longest_row_;
  Weather weather_;
  std::vector<Batch::Form> forms_;
  std::vector<std::string> tags_;
  std::vector<Move> moves_;
  std::set<int> with_room_;  // nodes whose budget has room for everything
  Fabric fabric_{dice_};
  Preferences preferences_;
  Batch::Odds odds_;
  uint64_t put_back_odds_ = 0;
  bool has_transports_ = false, needs_transports_ = false;

  Judge judge_;
  uint64_t last_serial_ = 0;
  Time now_ = Time() + 1s, storm_start_ = now_;
  std::deque<Publication> publications_;
  std::deque<Connection> connections_;
  std::deque<Node> nodes_;
};

}  // namespace tx::test
