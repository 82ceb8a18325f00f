// The extra TCP connections of a tcp link, which carry only the Data of large transfers.
//
// They keep small messages and control frames from waiting behind that Data, and they fill a
// network that limits each flow. A FlowTuner says how many the sending side uses. Only the side
// that dialled the link dials them, since the other may be unable to, so the other side asks with
// DialData. Until one is open, Data waits for a moment, and then uses the link. A connection that
// has been idle for two seconds is closed.
//
// When a connection ends, each side sends DataClosed with the bytes that it has written to it.
// After an idle connection each side still reads that many. After a cut, a side that has read fewer
// pulls its incomplete messages again.
//
// No I/O of its own, and no clock. Used under the engine's lock.
#pragma once

#include "protocol/flow_tuner.h"
#include "protocol/receiver.h"
#include "protocol/sender.h"

namespace tx {

class DataConnections final : public Task, Framer::Handler {
 public:
  static constexpr size_t kMost = FlowTuner::kCounts.back();

  DataConnections(Sender& sender, Receiver& receiver, ReceiveState& link, Transports& transports,
                  PeerHistory* history)
      : sender_(sender),
        receiver_(receiver),
        link_(link),
        transports_(transports),
        history_(history) {}

  // Set at the side that dialled the link. It dials until the link has that many connections.
  std::function<void(size_t)> dial;
  // Both sides know the connection by `number`. `token` is that of its events.
  void add(uint64_t number, uint64_t token, std::unique_ptr<Channel> channel);
  size_t size() const { return connections_.size(); }
  // Returns null if no connection has that token.
  Channel* channel_of(uint64_t token);
  // Handles a DialData or a DataClosed frame of the link.
  void handle_link_frame(const Frame& frame, std::string_view body);
  void on_link_closed() {
    link_is_open_ = false;
    connections_.clear();
    closing_.clear();
  }

  // For the Sender.
  bool is_worthwhile_for(uint64_t size) const;
  void on_stream_started();
  bool falls_back_to_link() const { return connections_.empty() && has_waited_; }
  void note_round_trip(Duration time) { link_.round_trip = std::min(link_.round_trip, time); }

  // As in Link.
  bool read();
  bool write();
  bool has_output() const;
  bool prepare_to_sleep();
  void trim();

  uint64_t largest_on_link = 8 * MiB;  // a larger transfer is spread, however fast the link is
  FlowTuner tuner;

 private:
  struct Connection {
    uint64_t number, token;
    Framer framer;
    Sender::OutgoingPtr writing = {};  // the stream whose frame the framer is writing
    uint64_t bytes_at_last_trim = 0;
    unsigned idle_trims = 0;
    bool has_said_closed = false;
    std::optional<uint64_t> peer_has_written = {};  // from its DataClosed
  };
  using Connections = std::list<Connection>;
  enum class Closing : char { kIdle, kCut, kAnswer };  // the body of a DataClosed

  RegionStreamPtr sink(const Frame& frame) override { return receiver_.sink(link_, frame); }
  void handle(const Frame& frame, std::string& body) override;
  void on_partial_head(const Frame&, std::string_view) override {}

  void advance() override;
  void ask_for_connections(Time now);
  void measure(Time now);
  size_t in_use() const { return std::min(connections_.size(), tuner.count()); }
  template <class Step>
  bool each_connection(Connections& list, Step step);
  bool flush(Connection& connection);
  void say_closed(Connection& connection, Closing why);
  void on_cut(Connections& list, Connections::iterator connection);
  void compare(uint64_t read, uint64_t written);
  void do_without_for_a_while();
  void on_fewer_connections();

  Sender& sender_;
  Receiver& receiver_;
  ReceiveState& link_;
  Transports& transports_;
  PeerHistory* const history_;
  bool link_is_open_ = true;

  Connections connections_, closing_;
  std::map<uint64_t, uint64_t> read_before_closing_;  // by number, until the peer's DataClosed
  uint64_t written_to_closed_ = 0;

  size_t asked_for_ = 0;
  Time next_request_;  // when to ask again, if too few have come
  Time no_requests_until_;
  Duration retry_pause_{};  // doubles while they do not come
  Time wait_until_ = kNever;
  bool has_waited_ = false;  // Data has waited for a first connection in vain

  std::optional<Time> measured_at_;  // set while throughput is being measured
  Time acknowledged_at_;
  uint64_t acknowledged_ = 0;
  bool is_spreading_ = false;  // the last large stream was spread
};

}  // namespace tx
