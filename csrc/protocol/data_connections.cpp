#include "protocol/data_connections.h"

namespace tx {
namespace {

// A transfer is also spread if it would keep one connection busy for longer than this, and than a
// few round trips. Spreading costs a round trip, since such Data is never eager.
constexpr Duration kLongestOnLink = 4ms;
constexpr int kRoundTripsOnLink = 4;

// A handshake takes three round trips, and a new connection a few more to reach its speed.
constexpr int kRoundTripsToSettle = 8;
constexpr Duration kShortestSettling = 50ms;
constexpr Duration kMeasuringStep = 10ms, kLongestSilence = 1s;
constexpr Duration kShortestRetryPause = 1s, kLongestRetryPause = 60s;
constexpr unsigned kIdleTrims = 2;
constexpr size_t kMostUnanswered = 1024;

}  // namespace

// ---- Opening and closing ----

void DataConnections::add(uint64_t number, uint64_t token, std::unique_ptr<Channel> channel) {
  connections_.push_back({number, token, Framer(std::move(channel))});
  if (connections_.size() > kMost) return on_cut(connections_, std::prev(connections_.end()));
  if (connections_.size() >= asked_for_) asked_for_ = 0, retry_pause_ = {};
  has_waited_ = false;
  wait_until_ = kNever;
  link_.framer.note_output();
}

Channel* DataConnections::channel_of(uint64_t token) {
  for (Connections* list : {&connections_, &closing_}) {
    const auto found = std::ranges::find(*list, token, &Connection::token);
    if (found != list->end()) return &found->framer.channel();
  }
  return nullptr;
}

void DataConnections::handle_link_frame(const Frame& frame, std::string_view body) {
  if (frame.type == FrameType::kDialData) {
    require(dial && frame.arg <= kMost, "a request for connections out of turn");
    return dial(frame.arg);
  }
  const auto why = Reader(body).get<Closing>();
  if (auto read = read_before_closing_.extract(frame.id)) return compare(read.mapped(), frame.arg);
  if (const auto open = std::ranges::find(connections_, frame.id, &Connection::number);
      open != connections_.end()) {
    closing_.splice(closing_.end(), connections_, open);
    on_fewer_connections();
  }
  const auto connection = std::ranges::find(closing_, frame.id, &Connection::number);
  if (connection == closing_.end()) {  // this side never had it
    if (why != Closing::kAnswer)
      link_.framer.post(FrameType::kDataClosed, frame.id, 0, bytes_of(Closing::kAnswer));
    return compare(0, frame.arg);
  }
  connection->peer_has_written = frame.arg;
  if (why != Closing::kCut) return;
  do_without_for_a_while();
  on_cut(closing_, connection);
}

// A frame that has been started counts as written, since nothing else will carry its bytes.
void DataConnections::say_closed(Connection& connection, Closing why) {
  if (std::exchange(connection.has_said_closed, true)) return;
  const Framer& framer = connection.framer;
  link_.framer.post(FrameType::kDataClosed, connection.number,
                    framer.bytes_written() + framer.unwritten(),
                    bytes_of(connection.peer_has_written ? Closing::kAnswer : why));
}

void DataConnections::on_cut(Connections& list, Connections::iterator connection) {
  if (&list == &connections_) do_without_for_a_while();
  say_closed(*connection, Closing::kCut);
  const uint64_t read = connection->framer.bytes_read();
  if (connection->peer_has_written) {
    compare(read, *connection->peer_has_written);
  } else if (read_before_closing_.size() < kMostUnanswered) {
    read_before_closing_[connection->number] = read;
  }
  written_to_closed_ += connection->framer.bytes_written();
  list.erase(connection);
  on_fewer_connections();
}

void DataConnections::compare(uint64_t read, uint64_t written) {
  if (read == written) return;
  transports_.transfers.note(history_, Event::kWarning,
                             "A data connection was cut, so what it carried is sent again.");
  receiver_.on_data_lost(link_);
}

// After a cut, the next connections might be cut too.
void DataConnections::do_without_for_a_while() {
  no_requests_until_ = transports_.scheduler.now() + kLongestRetryPause;
  has_waited_ = true;
}

void DataConnections::on_fewer_connections() {
  if (!sender_.has_spread_data()) return;
  sender_.mark_dirty();
  transports_.scheduler.wake(*this);
}

void DataConnections::trim() {
  for (Connection& one : closing_) one.framer.trim();
  for (auto next = connections_.begin(); next != connections_.end();) {
    const auto connection = next++;
    Framer& framer = connection->framer;
    framer.trim();
    const uint64_t bytes = framer.bytes_read() + framer.bytes_written();
    const bool is_idle = std::exchange(connection->bytes_at_last_trim, bytes) == bytes &&
                         !framer.in_frame() && !framer.is_reading_a_frame();
    connection->idle_trims = is_idle ? connection->idle_trims + 1 : 0;
    if (connection->idle_trims < kIdleTrims) continue;
    say_closed(*connection, Closing::kIdle);
    closing_.splice(closing_.end(), connections_, connection);
    on_fewer_connections();
  }
}

// ---- Moving frames ----

// An error ends only that connection. The link's own channel tells whether the peer is lost.
template <class Step>
bool DataConnections::each_connection(Connections& list, Step step) {
  bool worked = false;
  for (auto next = list.begin(); next != list.end();) {
    const auto connection = next++;
    try {
      worked |= step(*connection);
    } catch (const Error&) {
      on_cut(list, connection);
      worked = true;
    }
  }
  return worked;
}

bool DataConnections::read() {
  auto read_frames = [&](Connection& one) { return one.framer.read(*this); };
  const bool worked = each_connection(connections_, read_frames);
  if (closing_.empty()) return worked;
  const bool moved = each_connection(closing_, [&](Connection& one) {
    const bool wrote = flush(one);
    return read_frames(one) || wrote;
  });
  const size_t closed = std::erase_if(closing_, [&](Connection& one) {
    if (one.writing || !one.peer_has_written) return false;
    say_closed(one, Closing::kAnswer);
    if (one.framer.bytes_read() < *one.peer_has_written) return false;
    written_to_closed_ += one.framer.bytes_written();
    return true;
  });
  return worked || moved || closed > 0;
}

void DataConnections::handle(const Frame& frame, std::string& body) {
  require(frame.type == FrameType::kData, "a data connection carries another frame");
  receiver_.handle(link_, frame, body);
}

// Each connection starts at most one frame, so that a short stream is spread too.
bool DataConnections::write() {
  size_t position = 0;
  const bool worked = each_connection(connections_, [&](Connection& one) {
    if (position++ < in_use() && !one.writing)
      one.writing = sender_.start_spread_frame(one.framer, in_use());
    return flush(one);
  });
  if (worked && !measured_at_ && sender_.has_spread_data()) transports_.scheduler.wake(*this);
  return worked;
}

bool DataConnections::flush(Connection& connection) {
  Framer& framer = connection.framer;
  const uint64_t before = framer.bytes_written();
  if (connection.writing && framer.flush())
    sender_.frame_written(std::exchange(connection.writing, nullptr));
  return framer.bytes_written() != before;
}

bool DataConnections::has_output() const {
  return (sender_.has_spread_data() && !connections_.empty()) ||
         std::ranges::any_of(connections_, [](const Connection& one) { return bool(one.writing); });
}

bool DataConnections::prepare_to_sleep() {
  for (Connection& one : closing_) {
    if (!one.framer.channel().prepare_to_sleep(bool(one.writing))) return false;
  }
  size_t position = 0;
  return std::ranges::all_of(connections_, [&](Connection& one) {
    const bool may_start = position++ < in_use() && sender_.has_spread_data();
    return one.framer.channel().prepare_to_sleep(one.writing || may_start);
  });
}

// ---- Choosing their number ----

bool DataConnections::is_worthwhile_for(uint64_t size) const {
  return size > largest_on_link ||
         tuner.time_for(size) > std::max(kLongestOnLink, kRoundTripsOnLink * link_.round_trip);
}

void DataConnections::on_stream_started() {
  is_spreading_ = sender_.has_spread_data();
  if (!measured_at_ || (is_spreading_ && connections_.empty())) transports_.scheduler.wake(*this);
}

void DataConnections::advance() {
  if (!link_is_open_) return;
  const Time now = transports_.scheduler.now();
  if (!measured_at_ || now >= *measured_at_ + kMeasuringStep) measure(now);
  if (sender_.has_spread_data()) ask_for_connections(now);
  if (now < wait_until_) return;
  wait_until_ = kNever;
  has_waited_ = true;
  sender_.mark_dirty();
  transports_.transfers.note(history_, Event::kInfo,
                             "No data connection has opened yet, so large tensors use the link.");
}

void DataConnections::ask_for_connections(Time now) {
  if (connections_.size() >= tuner.count()) return;
  if (connections_.empty() && !has_waited_ && wait_until_ == kNever) {
    wait_until_ = now + kShortestSettling + kRoundTripsToSettle * link_.round_trip;
    transports_.scheduler.wake_at(wait_until_, *this);
  }
  if (now < no_requests_until_ || (asked_for_ >= tuner.count() && now < next_request_)) return;
  asked_for_ = tuner.count();
  retry_pause_ = std::clamp(2 * retry_pause_, kShortestRetryPause, kLongestRetryPause);
  next_request_ = now + retry_pause_;
  dial ? dial(asked_for_) : link_.framer.post(FrameType::kDialData, 0, asked_for_);
}

// Runs every kMeasuringStep for as long as bytes wait for the network, and the peer takes some.
void DataConnections::measure(Time now) {
  uint64_t written = written_to_closed_ + link_.framer.bytes_written();
  uint64_t undelivered = link_.framer.channel().undelivered();
  for (const Connection& one : connections_) {
    written += one.framer.bytes_written();
    undelivered += one.framer.channel().undelivered();
  }
  const uint64_t acknowledged = std::max(acknowledged_, written - std::min(undelivered, written));
  const bool is_busy = undelivered > 0 || sender_.has_data();
  if (!measured_at_ || acknowledged > acknowledged_) acknowledged_at_ = now;
  if (measured_at_) {
    tuner.add(acknowledged - acknowledged_, is_busy ? now - *measured_at_ : Duration(),
              is_spreading_ ? in_use() : 0,
              std::max(kShortestSettling, kRoundTripsToSettle * link_.round_trip));
  }
  acknowledged_ = acknowledged;
  measured_at_.reset();
  if (!is_busy || now - acknowledged_at_ > kLongestSilence) return;
  transports_.scheduler.wake_at(*(measured_at_ = now) + kMeasuringStep, *this);
}

}  // namespace tx
