// Making other threads wait with their writes to some pages, while those are copied.
//
// The pages are read-only meanwhile. A write to them faults, and the handler lets it try again
// until they are writable. Any other fault goes on to the handler that was there before.
#pragma once

#include <signal.h>
#include <sys/mman.h>
#include <time.h>

#include <atomic>
#include <cerrno>
#include <limits>
#include <utility>

namespace retape {

// One exists at a time.
class WriteBarrier {
 public:
  WriteBarrier(char* begin, size_t length) : begin_(begin), length_(length) {
    install();
    retry_until_ = std::numeric_limits<time_t>::max();
    mprotect(begin_, length_, PROT_READ);
  }
  WriteBarrier(const WriteBarrier&) = delete;

  ~WriteBarrier() {
    mprotect(begin_, length_, PROT_READ | PROT_WRITE);
    retry_until_ = seconds() + 2;  // a signal may arrive well after its fault
  }

 private:
  using Action = struct sigaction;

  static time_t seconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec;
  }

  static void install() {
    Action ours{}, found{};
    ours.sa_sigaction = &on_fault;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &ours, &found);
    if (found.sa_sigaction != &on_fault) previous_ = found;
  }

  static void on_fault(int signal, siginfo_t* info, void*) {
    const int reason = errno;
    if (info->si_code == SEGV_ACCERR && seconds() < retry_until_) {
      const timespec moment{0, 100'000};
      nanosleep(&moment, nullptr);
    } else {
      // The same instruction faults again. A signal that was sent has to be sent again.
      const Action previous = std::exchange(previous_, {});
      sigaction(signal, &previous, nullptr);
      if (info->si_code <= 0) raise(signal);
    }
    errno = reason;
  }

  static inline std::atomic<time_t> retry_until_ = 0;
  static inline Action previous_{};
  char* begin_;
  size_t length_;
};

}  // namespace retape
