// When each storage will be used next. A training step repeats, so the last one tells.
//
// Time counts calls. A storage that outlives a step is known by its serial number. One that is made
// anew in each step, such as a gradient, is known by where it first appears: after which use of
// which lasting storage. Those uses also set the clock right, so that a step which is a few calls
// longer than the last stays in line with it. A wrong forecast costs time, and never a result.
#pragma once

#include <unordered_map>

#include "checksum.h"
#include "pool.h"

namespace retape {

class Forecast {
 public:
  struct Uses {
    std::vector<int64_t> times;
    std::vector<int64_t> landmarks;  // those that are no replay's, and so come in every step
  };

  // What is known of one storage.
  struct Track {
    uint64_t serial, name;
    bool is_lasting;
    int64_t last_use;
    Ptr<Uses> now = std::make_shared<Uses>();
    Ptr<const Uses> before;
  };

  // What a replay makes differs from step to step, and so is not known again.
  enum Kind { kLasting, kMade, kReplayed };

  struct Event {
    int64_t time;
    uint64_t name;
  };

  int64_t position() const { return position_; }
  bool is_overlong() const { return clock_ > kLongestStep; }

  Track start_track(Kind kind) {
    const uint64_t serial = mix(++serials_, 0);
    const uint64_t name = kind == kMade ? mix(landmark_, ++appeared_) : serial;
    Track track{serial, name, kind == kLasting, kind == kLasting ? 0 : clock_};
    enrol(track);
    return track;
  }

  void tick() {
    ++clock_;
    ++position_;
  }

  void note_use(Track& track, bool is_replay) {
    Uses& uses = *track.now;
    track.last_use = clock_;
    if (uses.times.empty() || uses.times.back() != clock_) uses.times.push_back(clock_);
    if (is_replay || !track.is_lasting) return;
    const size_t count = uses.landmarks.size();
    uses.landmarks.push_back(clock_);
    landmark_ = mix(track.name, count);
    appeared_ = 0;
    if (track.before && count < track.before->landmarks.size()) {
      position_ = track.before->landmarks[count];
    }
  }

  // Return the number of calls until its next use.
  int64_t distance(const Track& track) const {
    // Backward retraces forward, so what was used longest ago is wanted last.
    if (!track.before || position_ > length_) return clock_ - track.last_use;
    const auto& times = track.before->times;
    const auto next = std::upper_bound(times.begin(), times.end(), position_);
    if (next != times.end()) return *next - position_;
    if (!track.is_lasting && clock_ - track.last_use < kJustUsed) return kJustUsed;
    const bool returns = track.is_lasting && !times.empty();
    return length_ - position_ + (returns ? times.front() : length_);
  }

  // Return the uses that came after this point in the last step, in order.
  c10::ArrayRef<Event> upcoming() const {
    auto later = [](int64_t time, const Event& event) { return time < event.time; };
    const auto next = std::upper_bound(order_.begin(), order_.end(), position_, later);
    return c10::ArrayRef(order_).slice(next - order_.begin());
  }

  // End a step. Each of the `survivors` is lasting from now on.
  void begin_step(const std::vector<Track*>& survivors) {
    for (Track* track : survivors) {
      if (!track->is_lasting) this_step_[track->serial] = track->now;
    }
    last_step_ = std::exchange(this_step_, {});
    order_.clear();
    for (const auto& [name, uses] : last_step_) {
      for (int64_t time : uses->times) order_.push_back({time, name});
    }
    auto earlier = [](auto& a, auto& b) {
      return std::tie(a.time, a.name) < std::tie(b.time, b.name);
    };
    std::sort(order_.begin(), order_.end(), earlier);
    length_ = std::exchange(clock_, 0);
    position_ = landmark_ = appeared_ = 0;
    for (Track* track : survivors) {
      *track = {track->serial, track->serial, true, 0};
      enrol(*track);
    }
  }

 private:
  static constexpr int64_t kLongestStep = 1 << 22, kJustUsed = 8;

  void enrol(Track& track) {
    this_step_[track.name] = track.now;
    if (auto found = last_step_.find(track.name); found != last_step_.end()) {
      track.before = found->second;
    }
  }

  std::unordered_map<uint64_t, Ptr<Uses>> this_step_, last_step_;
  std::vector<Event> order_;
  int64_t clock_ = 0, length_ = 0;
  int64_t position_ = 0;  // the time in the last step that corresponds to now
  uint64_t serials_ = 0, landmark_ = 0, appeared_ = 0;
};

}  // namespace retape
