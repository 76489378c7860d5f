// A stack to run on, and a switch between stacks that makes no system call.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
inline void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
inline void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
inline void __asan_unpoison_memory_region(const void*, size_t) {}
#endif

#define UNCHECKED __attribute__((no_sanitize("address")))

namespace emulator {

// A fibre with no stack of its own stands for the calling thread.
class Fibre {
 public:
  // The next switch to this fibre calls `entry`, which must begin with arrive() and never return.
  void reset(void (*entry)()) {
    if (!stack_) {
      // Odd sizes spread the stacks' tops over the cache's sets.
      static size_t made = 0;
      stack_bytes_ = 256 * 1024 + made++ % 64 * 320;
      stack_ = mmap(nullptr, stack_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (stack_ == MAP_FAILED) throw std::bad_alloc();
    }
    __asan_unpoison_memory_region(stack_, stack_bytes_);
    entry_ = entry;
  }

  UNCHECKED __attribute__((noinline)) void switch_to(Fibre& next) {
    previous_ = this;
    __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
    if (!__builtin_setjmp(registers_)) next.resume();
    arrive();
  }

  UNCHECKED void arrive() {
    __sanitizer_finish_switch_fiber(fake_stack_, &previous_->stack_, &previous_->stack_bytes_);
  }

 private:
  UNCHECKED __attribute__((noinline)) void resume() {
    if (!entry_) __builtin_longjmp(registers_, 1);
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {const_cast<void*>(stack_), 0, stack_bytes_};
    makecontext(&start, entry_, 0);
    entry_ = nullptr;
    setcontext(&start);
  }

  static inline Fibre* previous_;
  void* registers_[5];
  void (*entry_)() = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void* fake_stack_ = nullptr;
};

}  // namespace emulator
