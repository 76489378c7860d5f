// The system's headers that most CPU kernels use. Parsing them once for each level saves a quarter of the build.
#include <omp.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>
