// The machine's limits: how fast its threads read memory, and how fast they multiply and add in float32.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512F__
typedef float vec __attribute__((vector_size(64)));
#elif defined(__AVX__)
typedef float vec __attribute__((vector_size(32)));
#else
typedef float vec __attribute__((vector_size(16)));
#endif
#define UNROLLED _Pragma("GCC unroll 16")
static volatile float sink;

static inline __attribute__((always_inline)) double read_rate(const vec *data, size_t count, const int streams) {
    double start = omp_get_wtime();
#pragma omp parallel
    {
        size_t length = count / omp_get_num_threads() / streams - 200;  // streams must not share cache sets
        const vec *mine = data + omp_get_thread_num() * streams * length;
        vec sums[8] = {0};
        for (size_t i = 0; i < length; i++) {
            UNROLLED for (int s = 0; s < streams; s++) {
                __builtin_prefetch(mine + s * length + i + 16);
                sums[s] += mine[s * length + i];
            }
        }
        UNROLLED for (int s = 0; s < streams; s++) sink = sums[s][0];
    }
    return count * sizeof(vec) / (omp_get_wtime() - start);
}

static double flop_rate(void) {
    const long rounds = 50000000;
    double start = omp_get_wtime();
#pragma omp parallel
    {
        vec sums[12], factor = sink * 0 + 0.5f - (vec){0}, term = factor * 2;
        UNROLLED for (int i = 0; i < 12; i++) sums[i] = factor * (float)i;
        for (long round = 0; round < rounds; round++) UNROLLED for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + term;
        UNROLLED for (int i = 0; i < 12; i++) for (size_t j = 0; j < sizeof(vec) / 4; j++) sink = sums[i][j];
    }
    return 2.0 * rounds * 12 * (sizeof(vec) / 4) * omp_get_max_threads() / (omp_get_wtime() - start);
}

int main(void) {
    const size_t bytes = 1ul << 30, count = bytes / sizeof(vec);
    vec *data = aligned_alloc(1 << 21, bytes);
#ifdef MADV_HUGEPAGE
    madvise(data, bytes, MADV_HUGEPAGE);
#endif
    memset(data, 1, bytes);
    double bandwidth = 0, flops = 0;
    for (int round = 0; round < 3; round++) {
        double rates[] = {read_rate(data, count, 2), read_rate(data, count, 4), read_rate(data, count, 8)}, rate = flop_rate();
        for (int i = 0; i < 3; i++) bandwidth = rates[i] > bandwidth ? rates[i] : bandwidth;
        flops = rate > flops ? rate : flops;
    }
    printf("{\"bandwidth\": %g, \"flops\": %g}\n", bandwidth, flops);
}
