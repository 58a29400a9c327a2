// Part of the bridge: keeps torch's threads off the cores while XLA runs.

#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace {

struct OpenMP {
  void (*start)(void (*)(void*), void*, unsigned);
  void (*end)();
  int (*team_size)();
} openmp;

// Holds the calling thread's OpenMP team asleep, in a parallel region that does nothing else.
// Torch's ops would run on one thread meanwhile. thread_pools.py has the reason.
class Parking {
 public:
  void Begin(int threads) {
    if (threads < 2 || !openmp.start) return;
    parked_ = true, awake_ = 1;
    openmp.start(Wait, this, threads);
  }
  void End() {
    if (!parked_) return;
    callers_core_ = Core();
    mutex_.lock(), parked_ = false, mutex_.unlock();
    released_.notify_all();
    while (awake_ < openmp.team_size()) std::this_thread::yield();
    openmp.end();
  }

 private:
  static void Wait(void* parking) {
    auto& self = *static_cast<Parking*>(parking);
    auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(20);
    while (self.parked_ && std::chrono::steady_clock::now() < until) {
    }
    std::unique_lock lock(self.mutex_);
    self.released_.wait(lock, [&] { return !self.parked_; });
    lock.unlock();
    // While XLA's threads still spin, this one can wake on the caller's core, and block it.
    if (Core() == self.callers_core_) Leave(self.callers_core_);
    ++self.awake_;
  }
#ifdef __linux__
  static int Core() { return sched_getcpu(); }
  static void Leave(int core) {
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(core, &others);
    if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
  }
#else
  static int Core() { return 0; }
  static void Leave(int) {}
#endif
  std::mutex mutex_;
  std::condition_variable released_;
  std::atomic<bool> parked_{false};
  std::atomic<int> awake_;
  int callers_core_;
};

}  // namespace
