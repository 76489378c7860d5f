// Large outputs come fresh from the kernel, and faulting them in 4 KB at a time costs more than filling them.
#pragma once

#include <sys/mman.h>

#include "common/cpu.h"

namespace scatr {
namespace {

// Only a hint, as numpy gives for its own large arrays. Covers the huge pages that lie wholly inside.
template <class T>
void prefer_huge_pages(T* data, int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = ceil_div(uintptr_t(data), kPage) * kPage, end = uintptr_t(data + count) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace
}  // namespace scatr
