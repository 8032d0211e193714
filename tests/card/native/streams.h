// The order of work on streams, and the race detector.
//
// Each launch gets the next tick of its stream. A Clock gives, for every stream, the last tick that
// is certain to have finished. Streams and the host each have one, and waiting merges them. Two
// accesses race if they overlap, one writes, and the earlier is not in the later one's clock.
//
// Kernels run when they are launched. Asynchronous copies run as late as the clocks allow.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/StringUtil.h>

#include <array>
#include <cstring>
#include <deque>

#include "state.h"

namespace card {

constexpr int kPooledStreams = 32;
constexpr int kStreams = kDevices * (1 + kPooledStreams);
// A real launch queue is finite too, so the host is never far ahead of a stream.
constexpr int64_t kQueueDepth = 1024;

using Clock = std::array<int64_t, kStreams>;

inline void merge(Clock& into, const Clock& other) {
  for (int stream = 0; stream < kStreams; ++stream) {
    into[stream] = std::max(into[stream], other[stream]);
  }
}

// Streams are numbered across devices.
inline int stream_number(c10::DeviceIndex device, c10::StreamId id) {
  return id * kDevices + device;
}
inline int stream_number(c10::Stream stream) {
  return stream_number(stream.device_index(), stream.id());
}
inline c10::DeviceIndex device_of_stream(int stream) {
  return stream % kDevices;
}

inline thread_local c10::StreamId current_stream_ids[kDevices];

inline int current_stream(c10::DeviceIndex device) {
  return stream_number(device, current_stream_ids[device]);
}

struct Span {
  char* begin;
  char* end;

  size_t size() const { return end - begin; }
  bool overlaps(Span other) const { return begin < other.end && other.begin < end; }
};

// Callers hold the mutex.
class Streams {
 public:
  const Clock& clock(int stream) const { return streams_[stream].clock; }

  void wait(int stream, const Clock& event) { merge(streams_[stream].clock, event); }

  // Start a kernel, which the caller then runs.
  void launch(int stream, const std::string& name) {
    enqueue(stream, name);
    run_copies(clock(stream));
  }

  void launch_late_copy(int stream, const std::string& name, Span to, const char* from) {
    enqueue(stream, name);
    late_copies_.push_back({stream, clock(stream)[stream], to, from});
  }

  bool has_late_copies() const { return !late_copies_.empty(); }

  // Note that the latest launch on `stream` uses `span`.
  void access(int stream, Span span, bool writes) {
    Stream& own = streams_[stream];
    const Access access{span, writes, own.clock[stream], own.latest_name};
    for (int other = 0; other < kStreams; ++other) {
      if (other != stream && !streams_[other].unfinished.empty()) find_race(access, stream, other);
    }
    own.unfinished.push_back(access);
  }

  std::vector<std::string> take_races() { return std::exchange(races_, {}); }

  bool is_finished(const Clock& event) const {
    for (int stream = 0; stream < kStreams; ++stream) {
      if (event[stream] > host_[stream]) return false;
    }
    return true;
  }

  // Work finishes only when it must. A host that does nothing but ask is waiting for it.
  bool query(const Clock& event) {
    if (!is_finished(event) && ++idle_queries_ > kMostIdleQueries) host_waits(event, "query");
    return is_finished(event);
  }

  void host_waits(Clock event, const std::string& cause) {
    ++counters.waits[cause];
    finish(event);
  }

  void host_waits_for_device(c10::DeviceIndex device, const std::string& cause) {
    Clock all{};
    for (int stream = 0; stream < kStreams; ++stream) {
      if (device_of_stream(stream) == device) merge(all, clock(stream));
    }
    host_waits(all, cause);
  }

 private:
  static constexpr int kMostIdleQueries = 1000;
  static constexpr size_t kMostRaces = 20;

  struct Access {
    Span span;
    bool writes;
    int64_t tick;
    const std::string* name;
  };

  struct Stream {
    Clock clock{};
    Clock at_last_full_queue{};
    const std::string* latest_name = nullptr;
    std::deque<Access> unfinished;
  };

  struct LateCopy {
    int stream;
    int64_t tick;
    Span to;
    const char* from;
  };

  void enqueue(int number, const std::string& name) {
    auto counted = counters.kernels.try_emplace(name).first;
    ++counted->second;
    idle_queries_ = 0;
    Stream& stream = streams_[number];
    stream.latest_name = &counted->first;
    if (stream.clock[number] % kQueueDepth == 0) {
      finish(std::exchange(stream.at_last_full_queue, stream.clock));
    }
    ++stream.clock[number];
  }

  // The order of launches agrees with every wait, so copies can run in it.
  void run_copies(const Clock& reached) {
    std::erase_if(late_copies_, [&](const LateCopy& copy) {
      if (copy.tick > reached[copy.stream]) return false;
      std::memmove(copy.to.begin, copy.from, copy.to.size());
      return true;
    });
  }

  void finish(const Clock& event) {
    run_copies(event);
    merge(host_, event);
    for (int stream = 0; stream < kStreams; ++stream) {
      auto& accesses = streams_[stream].unfinished;
      while (!accesses.empty() && accesses.front().tick <= host_[stream]) accesses.pop_front();
    }
  }

  void find_race(const Access& later, int stream, int other) {
    const auto& accesses = streams_[other].unfinished;
    for (auto earlier = accesses.rbegin(); earlier != accesses.rend(); ++earlier) {
      if (earlier->tick <= clock(stream)[other] || races_.size() == kMostRaces) return;
      if (earlier->span.overlaps(later.span) && (earlier->writes || later.writes)) {
        races_.push_back(describe(later, stream) + " while " + describe(*earlier, other));
        return;
      }
    }
  }

  static std::string describe(const Access& access, int stream) {
    return c10::str(*access.name, access.writes ? " writes " : " reads ", access.span.size(),
                    " bytes on stream ", stream / kDevices, " of device ", stream % kDevices);
  }

  std::array<Stream, kStreams> streams_;
  Clock host_{};
  std::vector<LateCopy> late_copies_;
  std::vector<std::string> races_;
  int idle_queries_ = 0;
};

inline Streams& streams = *new Streams;

}  // namespace card
