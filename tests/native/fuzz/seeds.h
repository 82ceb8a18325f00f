// The inputs that fuzzing starts from. The first byte of each names its target.
#pragma once

#include "fuzz/frames.h"

namespace tx::test {

inline std::string counted(std::string_view bytes) {
  return concat(bytes_of(uint16_t(bytes.size())), bytes);
}

inline Value key_that_repeats_its_text() {
  Value key;
  const uint32_t tuple = key.add(Kind::kTuple);
  const Text text = key.payload.manifest.add_text(std::string(200, 'k'));
  for (int i = 0; i < 4; ++i) key.add(Kind::kStr, std::bit_cast<uint64_t>(text));
  key.close(tuple);
  return key;
}

// Whole exchanges of the frames in protocol/chunks.h, for each mode of a connection.
inline std::vector<std::string> chunk_scripts() {
  using enum FrameType;
  // `header` has the flags, the id and the argument.
  auto frame = [](FrameType type, const char* header, std::string_view body = "") {
    return concat('F', char('0' + int(type)), header, counted(body));
  };
  auto numbers = [](FrameType type, const char* header, std::initializer_list<uint64_t> body) {
    std::string script = concat('W', char('0' + int(type)), header, body.size());
    for (uint64_t number : body)
      script += number < 10 ? concat(number) : concat('#', bytes_of(number));
    return script;
  };
  auto chunk = [&](const char* header, uint64_t flags, uint64_t size, uint64_t count = 1) {
    return numbers(kChunk, header, {1, flags, 7, 1, size, 9, count});
  };
  auto push = [&](const char* header, uint64_t size) {
    std::string body;
    Writer(body).put(PushRequest{1, 1}).array(std::vector{size});
    return frame(kPush, header, body);
  };
  const std::string credit = concat("E:00#", bytes_of(uint64_t(1 * MiB)));
  const std::string profile = frame(
      kProfile, "010", Profile{{{"fake", "shm", "tcp"}, {}, {}, true, ""}, "m", "p", {0}}.encode());
  const std::string opened = frame(kOpened, "010", OpenAnswer{"", "there"}.encode());
  const std::string key = frame(kKey, "017", "12345678");
  const std::string trial = concat(chunk("001", 0, 64 * KiB), "tt", frame(kLaunched, "001"), "B",
                                   frame(kReleased, "001"));
  const std::string no_bits(1, '\0');
  auto open = [&](const char* route) {
    return frame(kOpen, "010", OpenRequest{route, "p", kHost, false}.encode());
  };

  std::vector<std::string> scripts;
  auto add = [&](const auto&... parts) { scripts.push_back(concat(parts...)); };
  for (int mode = 0; mode < 5; ++mode) {
    const std::string start = concat("f00", char('4' + 8 * mode));
    // The peer is the owner.
    const std::string connected = concat(start, "raO01H010aO01", profile, opened, key, trial);
    const std::string first = concat(connected, chunk("012", 0, 64 * KiB, 4));
    const std::string ended = concat(first, frame(kLaunched, "012"), "B");
    add(ended, frame(kReleased, "012"), "E2011ra-", chunk("020", ChunkHeader::kGrant, 32 * KiB),
        "H020aO00BE2021", frame(kRevoke, "017"));
    add(ended, frame(kReleased, "012", "void"));
    add(first, "bc1bE3010");
    add(first, frame(kFailed, "010", "no"), "Bkt");
    add(connected,
        frame(kChunk, "012",
              encode_chunk({1, ChunkHeader::kStaged},
                           std::vector{Descriptor{7, 1, 64, 8, 2, {5, 3}}})),
        "Bx");
    // The peer is the reader.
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
  // Tensors on a GPU cross the link itself, by the direct copy or as pushed Data.
  for (const char* start : {"f001", "f002"}) {
    add(start, "rag00018H010ag00018", profile, frame(kOpened, "010", OpenAnswer{"no"}.encode()),
        frame(kOpened, "020", OpenAnswer{}.encode()), numbers(kChunk, "011", {2, 0, 0, 1, 8, 0, 1}),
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

  for (const Address& address : {kDialer, kAcceptor}) {
    add("a", address.text());
    add("a ", address.location(), "\n");
    add("t", Ticket{address, 7}.text());
  }

  for (Purpose purpose : {Purpose::kMessages, Purpose::kFetch, Purpose::kIdentify}) {
    const auto [dialled, answered] = converse(dialer(purpose), acceptor());
    add("g09", dialled);
    add("g10", answered);
  }
  add("g19", Handshake::refusal(Error(ErrorCode::kUnauthorized, "no")));
  add("g29fe80::1%eth0");

  for (const char* recipe :
       {"t0020", "[t1112345o2232345=0O00]", "<{sao00213i1(b1x2y3)(i1s2)t32310}",
        "{x1t0012(b0)-s1t011122}", "[o01212o01212]"}) {
    const std::string head = head_of(Input(recipe).value().payload, "7", true);
    add("h0-", head);
    add("h0", recipe, head);
    add("h2[o00212=0]", head);
    add("f001ra", recipe, "r7-F0010", counted(head), "jD0114E2011");
    add("s", recipe, "-", kDescribe);
    add("s", recipe, "z0");
  }
  // Random changes seldom land just past a bound, so these come with each byte moved up by one.
  auto add_off_by_one = [&](std::string_view start, const std::string& rest) {
    for (size_t i = 0; i < rest.size(); ++i) {
      add(start, rest.substr(0, i), char(rest[i] + 1), rest.substr(i + 1));
    }
  };
  add_off_by_one("h0-", head_of(Input("<{sat00112x1[o00012]}").value().payload, "", false));
  add_off_by_one("so001245", "z223002400");
  add_off_by_one("g09", converse(dialer(Purpose::kMessages), acceptor()).first);

  const char* publication = "<{sao0023456sb[t101234=0](i1)O20}";
  for (const char* selection :
       {"{saz32100100030/2}", "{sb{b1z200003/0/}(i1)z13192}", "{sb[z0z0]}"}) {
    add("s", publication, selection);
    add("s", publication, "-", request_of(Input(selection).value()));
    add("f200p", publication, "G011", selection, "F6011", counted("\1"), "E7010");
  }

  // Each script starts with the peer's role, the budget, and the link: see frames.h. A frame is its
  // type (':' is Credit), flags, id and argument.
  const std::string credit = concat("E:00#", bytes_of(uint64_t(1 * MiB)));
  auto pull = [](char attempt) { return concat("F601", attempt, counted("\1")); };
  add("f000rat0020H010at0020H020bo0020tD0212E2021nb-j");            // inline; pulled early
  add("f002raO00H010aO00jE2011raO00H020aO00e1jc2E3020");            // direct; then it fails
  add("f001raO11H210aO01D410BE2011H220aO01o1");                     // eager and lent
  add("f010H010at0020E4000ra-rb-c2F0120", counted("ab"), "E3020");  // starved; a head in parts
  add("f000", credit, "saO10", pull('1'), "E8010", pull('2'), "c1E7010");
  add("f001", credit, "w9saO01sbt0020aE8010", pull('1'), pull('2'), "F7010",
      counted(encode({{"ucx", 1}})), "E9020");
  add("f000sat0020sbo0020F;000", counted("b"), "c1F9021", counted("no"), "E<011E:100E=000");
  add("f102f-H010O00jE2011fo0020H020o0020c2f-E3035");    // we fetch
  add("f201pO01G011-E8010", pull('1'), "u1G021-G032-");  // it fetches
  add("f000R", counted(concat(bytes_of(Frame{FrameType::kWant, 0, 1}), "a")));

  for (const std::string& script : chunk_scripts()) add(script);

  // What has gone wrong before.
  add("h0-", head_of(key_that_repeats_its_text().payload, "", false));
  return seeds;
}

}  // namespace tx::test
