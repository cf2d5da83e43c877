// Threads, through OpenMP where the compiler has it. Without it every loop runs on the caller's.
#pragma once

#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace dnc::cpu {

inline int thread_number() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

// Calls body(task, thread) for each task, on whichever thread is free. The team keeps torch's size
// even for few tasks: libgomp would end the spare threads, and torch start them again.
template <class Body>
void parallel_for(int64_t tasks, [[maybe_unused]] int threads, const Body& body) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < tasks; ++task) body(task, thread_number());
}

}  // namespace dnc::cpu
