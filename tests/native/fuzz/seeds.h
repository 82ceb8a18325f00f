// The seed corpus: the inputs that fuzzing starts from.
//
// The first byte of an input chooses its target, and the target's comment gives the format of the
// rest: parsers.h for 'a', 't', 'g', 'h' and 's', and frames.h for 'f'. input.h defines the fields
// that they share, and the recipes for values. For example, "f002raO00H010aO00jE2011" reads:
//
//   f        the frames target
//   002      the peer sends and receives; the budget is 1 MiB; the link is shm with the direct copy
//   raO00    the application receives tag 'a' into a contiguous tensor of 32 KiB
//   H010aO00 the peer sends a Head (flags 0, offer 1, epoch 0) with tag 'a' and such a tensor
//   j        the copier copies one slice
//   E2011    the peer sends a Commit (type 2, flags 0, offer 1, attempt 1)
//
// To add a seed, call add() in seeds(), which concatenates its arguments. Write a STRING field with
// length_prefixed(), and a large NUMBER as '#' and bytes_of() a uint64_t. When the fuzzer finds a
// bug, add an input for it at the end of seeds(). `make fuzz` runs every seed.
#pragma once

#include "fuzz/frames.h"

namespace tx::test {

// Encodes a STRING field.
inline std::string length_prefixed(std::string_view bytes) {
  return concat(bytes_of(uint16_t(bytes.size())), bytes);
}

// A tuple whose four strings all refer to the same text in the manifest, so that as a dict key it
// would expand to more bytes than its whole head.
inline Value key_that_repeats_its_text() {
  Value key;
  const uint32_t tuple = key.add(Kind::kTuple);
  const Text text = key.payload.manifest.add_text(std::string(200, 'k'));
  for (int i = 0; i < 4; ++i) key.add(Kind::kStr, std::bit_cast<uint64_t>(text));
  key.close(tuple);
  return key;
}

// Scripts for the frames target with whole exchanges of the frames in protocol/chunks.h, for each
// Connection::Mode.
inline std::vector<std::string> chunk_scripts() {
  using enum FrameType;
  // An 'F' action. In these helpers, `header` is three digits: the flags, the id and the arg.
  auto frame = [](FrameType type, const char* header, std::string_view body = "") {
    return concat('F', char('0' + int(type)), header, length_prefixed(body));
  };
  // A 'W' action: a frame whose body is these 64-bit words.
  auto numbers = [](FrameType type, const char* header, std::initializer_list<uint64_t> body) {
    std::string script = concat('W', char('0' + int(type)), header, body.size());
    for (uint64_t number : body)
      script += number < 10 ? concat(number) : concat('#', bytes_of(number));
    return script;
  };
  // A Chunk on connection 1 with one descriptor: key 7, base 1, and `size` bytes.
  auto chunk = [&](const char* header, uint64_t flags, uint64_t size, bool strided = false) {
    return numbers(kChunk, header, {1, flags, 7, 1, size, strided});
  };
  // A Push that asks for batch 1, with one piece of `size` bytes.
  auto push = [&](const char* header, uint64_t size) {
    std::string body;
    Writer(body).put(PushRequest{1, 1}).array(std::vector{size});
    return frame(kPush, header, body);
  };
  const std::string credit = concat("E:00#", bytes_of(uint64_t(1 * MiB)));
  // The owner's answers while the endpoint opens connection 1, and its side of the trial read.
  const std::string profile = frame(
      kProfile, "010", Profile{{{"fake", "shm", "tcp"}, {}, {}, true, ""}, "m", "p", {0}}.encode());
  const std::string opened = frame(kOpened, "010", OpenAnswer{"", "there"}.encode());
  const std::string key = frame(kKey, "017", "12345678");
  const std::string trial = concat(chunk("001", 0, 64 * KiB), "tt", frame(kLaunched, "001"), "B",
                                   frame(kReleased, "001"));
  const std::string no_bits(1, '\0');  // the body of a Pull that asks for no tensor
  auto open = [&](const char* route) {
    return frame(kOpen, "010", OpenRequest{route, "p", kHost, false}.encode());
  };

  std::vector<std::string> scripts;
  auto add = [&](const auto&... parts) { scripts.push_back(concat(parts...)); };
  for (int mode = 0; mode < 5; ++mode) {
    // The link is shm, and prefers the fake backend in this mode.
    const std::string start = concat("f00", char('4' + 8 * mode));
    // The peer is the owner. In order: a read that succeeds, and then a lease that is granted
    // unasked; a read whose bytes are declared void; a cancelled read; a failed connection; a
    // staged chunk; and a chunk of an indexed tensor.
    const std::string connected = concat(start, "raO01H010aO01", profile, opened, key, trial);
    const std::string first = concat(connected, chunk("012", 0, 256 * KiB));
    const std::string ended = concat(first, frame(kLaunched, "012"), "B");
    add(ended, frame(kReleased, "012"), "E2011ra-", chunk("020", ChunkHeader::kGrant, 32 * KiB),
        "H020aO00BE2021", frame(kRevoke, "017"));
    add(ended, frame(kReleased, "012", "void"));
    add(first, "bc1bE3010");
    add(first, frame(kFailed, "010", "no"), "Bkt");
    add(connected, chunk("012", ChunkHeader::kStaged, 128), "Bx");
    add(start, "raO01H010aO41", profile, opened, key, trial, chunk("012", 0, 256 * KiB, true), "B");
    // The peer is the reader. In order: a trial; a whole send, and then a cancelled one; and a send
    // of a gapped tensor that is cancelled after one chunk.
    const std::string offered = concat(start, credit, frame(kQuery, "010"), open("fake"));
    const uint64_t flags = mode >= 1 && mode <= 3 ? uint64_t(LeaseRequest::kPushed) : 0;
    add(offered, numbers(kLease, "001", {1, flags | LeaseRequest::kTrial, 2, 3}),
        push("001", 64 * KiB), "B", frame(kRelease, "001", "?"), frame(kClose, "010"));
    add(offered, "saO01", numbers(kLease, "011", {1, flags | LeaseRequest::kWhole}), push("011", 9),
        "B", frame(kRelease, "011", "?"), frame(kPull, "011", no_bits), "E7010saO01c2",
        frame(kRelease, "020"), frame(kUseLink, "000"));
    add(offered, "saO11", numbers(kLease, "011", {1, flags, 1}), push("011", 64 * KiB), "b",
        frame(kChunkDone, "011"), "c1");
  }
  // GPU tensors with no backend: they cross the link itself, as pushed Data over tcp or by the
  // direct copy over shm. In order: a receive, a send, and an inline tensor that is received into a
  // GPU tensor.
  for (const char* start : {"f001", "f002"}) {
    add(start, "rag00018H010ag00018", profile, frame(kOpened, "010", OpenAnswer{"no"}.encode()),
        frame(kOpened, "020", OpenAnswer{}.encode()), numbers(kChunk, "011", {2, 0, 0, 1, 8, 0}),
        "D8#TSSSSSSS03B", frame(kReleased, "011"), "BE2011");
    add(start, credit, open("link"), "sag00018", numbers(kLease, "011", {1, 10}), "B",
        push("011", 8), frame(kRelease, "011", "?"), frame(kPull, "011", no_bits), "E7010");
    add(start, "H010at00018rag00018B");
  }
  return scripts;
}

inline std::vector<std::string> seeds() {
  std::vector<std::string> seeds;
  auto add = [&](const auto&... parts) { seeds.push_back(concat(parts...)); };

  // Addresses and tickets.
  for (const Address& address : {kDialer, kAcceptor}) {
    add("a", address.text());
    add("a ", address.location(), "\n");
    add("t", Ticket{address, 7}.text());
  }

  // Handshakes: each side's bytes of a valid one, a refusal, and an unusual host name.
  for (Purpose purpose :
       {Purpose::kMessages, Purpose::kFetch, Purpose::kIdentify, Purpose::kData}) {
    const auto [dialled, answered] = run_handshake(dialer(purpose), acceptor());
    add("g09", dialled);
    add("g10", answered);
  }
  add("g19", Handshake::refusal(Error(ErrorCode::kUnauthorized, "no")));
  add("g29fe80::1%eth0");

  // For each value: its head with no `into`, with a matching `into` and with another one; the same
  // head as a frame; and a request to describe the value, and one to select all of it.
  for (const char* recipe :
       {"t0020", "[t1112345o2232345=0O00]", "<{sao00213i1(b1x2y3)(i1s2)t32310}",
        "{x1t0012(b0)-s1t011122}", "[o01212o01212]"}) {
    const std::string head = head_of(Input(recipe).value().payload, "7", true);
    add("h0-", head);
    add("h0", recipe, head);
    add("h2[o00212=0]", head);
    add("f001ra", recipe, "r7-F0010", length_prefixed(head), "jD0114E2011");
    add("s", recipe, "-", kDescribe);
    add("s", recipe, "z0");
  }
  // Random mutations seldom put a field just past its bound. So this adds one seed for each byte of
  // `rest`, with that byte increased by one.
  auto add_off_by_one = [&](std::string_view start, const std::string& rest) {
    for (size_t i = 0; i < rest.size(); ++i) {
      add(start, rest.substr(0, i), char(rest[i] + 1), rest.substr(i + 1));
    }
  };
  add_off_by_one("h0-", head_of(Input("<{sat00112x1[o00012]}").value().payload, "", false));
  add_off_by_one("h0-", head_of(Input("O40").value().payload, "", true));
  // A strided tensor of the shared pool, which is shared, and then copied to `into`.
  Value shared = Input("O10").value();
  const auto& [segment, block] = shared_block();
  shared.payload.regions[0].view.data = segment->data() + block.offset;
  shared.payload.regions[0].share = true;
  add_off_by_one("h0-", head_of(shared.payload, "", true));
  add("h0O00", head_of(shared.payload, "", true));
  // An index array of three entries.
  std::string array;
  Writer(array).array(std::vector<int64_t>{1, 3, 2, 0, -1});
  add_off_by_one("so001245", "z232114000" + array);
  add("sO40z14000", array);
  add_off_by_one("so001245", "z223002400");
  add_off_by_one("g09", run_handshake(dialer(Purpose::kMessages), acceptor()).first);

  // Selections from one publication: as a recipe, as an encoded request, and in a whole fetch.
  const char* publication = "<{sao0023456sb[t101234=0](i1)O20}";
  for (const char* selection :
       {"{saz32100100030/2}", "{sb{b1z200003/0/}(i1)z13192}", "{sb[z0z0]}"}) {
    add("s", publication, selection);
    add("s", publication, "-", request_of(Input(selection).value()));
    add("f200p", publication, "G011", selection, "F6011", length_prefixed("\1"), "E7010");
    add("f200p", publication, "G611", selection, "G621", selection, "E9010");  // held fetches
  }

  // Scripts for the frames target. `credit` is a Credit frame for 1 MiB, without which the endpoint
  // cannot send. pull() is a Pull for the first tensor of offer 1.
  const std::string credit = concat("E:00#", bytes_of(uint64_t(1 * MiB)));
  auto pull = [](char attempt) { return concat("F601", attempt, length_prefixed("\1")); };
  // An inline message, and then an offer that is pulled before its receive is posted.
  add("f000rat0020H010at0020H020bo0020tD0212E2021nb-j");
  // A direct copy that succeeds, and then one that fails, is cancelled and is withdrawn.
  add("f002raO00H010aO00jE2011raO00H020aO00e1jc2E3020");
  // An eager Head with zero-copy Data, and then an eager Head that no receive waits for.
  add("f001raO11H210aO01D410BE2011H220aO01o1");
  // With a budget of zero: a Starved sender, and a fragment of a head that is then withdrawn.
  add("f010H010at0020E4000ra-rb-c2F0120", length_prefixed("ab"), "E3020");
  // A send that is pulled, paused, pulled again, cancelled and then acknowledged.
  add("f000", credit, "saO10", pull('1'), "E8010", pull('2'), "c1E7010");
  // Two sends on a channel that blocks. The first gets an Ack with a backend's bytes, and the
  // second a Decline.
  add("f001", credit, "w9saO01sbt0020aE8010", pull('1'), pull('2'), "F7010",
      length_prefixed(encode({{"ucx", 1}})), "E9020");
  // Sends with no credit, and then Want, Decline, Progress, Credit and Bye.
  add("f000sat0020sbo0020F;000", length_prefixed("b"), "c1F9021", length_prefixed("no"),
      "E<011E:010E=000");
  // The endpoint fetches three times.
  add("f102f-H010aO00jE2011fo0020H020ao0020c2f-E3035");
  // The peer fetches a publication, and then a released one and an unknown one.
  add("f201pO01G011-E8010", pull('1'), "u1G021-G032-");
  // The peer writes: a tensor by the direct copy, an inline one to a part, and one that is released
  // on its way. Then it writes to a publication that allows no writes.
  add("f202PO00V011-H010aO00jE2011V021z110000H020at0000V031-H030aO00u1jpt0020V042-H040at0020");
  // The endpoint writes three times: one succeeds, one is refused, and one fails.
  auto answer = [](FrameType type, const char* header) {
    return concat('E', char('0' + int(type)), header);
  };
  add("f100vO00", pull('1'), "E7010", answer(FrameType::kWritten, "010"), "vt0020",
      answer(FrameType::kRefused, "027"), "vO00c3", answer(FrameType::kWritten, "034"));
  // Data out of order, a second message that is pulled ahead, and a data connection that is cut.
  add("f001raO00H010aO00H020aO00d011>#", bytes_of(uint64_t(16 * KiB)),
      concat('F', char('0' + int(FrameType::kDataClosed)), "019", length_prefixed("\1")),
      "D012?E2012", answer(FrameType::kDialData, "001"));
  // A Want frame, as raw bytes.
  add("f000R", length_prefixed(concat(bytes_of(Frame{FrameType::kWant, 0, 1}), "a")));

  for (const std::string& script : chunk_scripts()) add(script);

  // Regression inputs, for bugs that have been found.
  add("h0-", head_of(key_that_repeats_its_text().payload, "", false));
  return seeds;
}

}  // namespace tx::test
