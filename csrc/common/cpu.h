// What a cpu*.cpp file includes. Each is compiled once per level of vector instructions.
#pragma once

#include <omp.h>

#include <algorithm>

#include "common/export.h"
#include "common/simd.h"

#define SCATR_QUOTED_(word) #word
#define SCATR_QUOTED(word) SCATR_QUOTED_(word)
#define SCATR_BACKEND SCATR_QUOTED(SCATR_LEVEL)
#define SCATR_CALL_SCOPE

namespace scatr {

// The most threads that a parallel loop uses. Ask outside the loop: the context is the calling thread's.
inline int thread_count() { return context().threads; }

// Below thread_count(); for scratch space per thread.
inline int thread_index() { return omp_get_thread_num(); }

// Calls `body(begin, end)` on one range per thread, each of about `grain` items or more.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  const int64_t ranges = std::min<int64_t>(thread_count(), count / std::max<int64_t>(grain, 1));
  if (ranges <= 1) {
    if (count > 0) body(int64_t{0}, count);
    return;
  }
  // Always the whole team: libgomp ends the threads that a smaller team leaves over.
#pragma omp parallel for num_threads(thread_count()) schedule(static, 1)
  for (int64_t i = 0; i < ranges; ++i) body(count * i / ranges, count * (i + 1) / ranges);
}

// Calls `body(task)` for each task; a thread takes the next one when it is free.
template <class Body>
void parallel_tasks(int64_t count, const Body& body) {
  if (count <= 1 || thread_count() <= 1) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
#pragma omp parallel for num_threads(thread_count()) schedule(dynamic)
  for (int64_t task = 0; task < count; ++task) body(task);
}

}  // namespace scatr
