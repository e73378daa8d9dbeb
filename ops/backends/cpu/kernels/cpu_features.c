// Which instruction sets this processor has. Asked of the scalar build, which runs anywhere; build.py then chooses.
#include "kernel.h"

// cpu_features() sets bit i if the processor has the i-th of these.
#if defined(__x86_64__)
#include <cpuid.h>
#define HAS(feature) (__builtin_cpu_supports(feature) != 0)

EXPORT const char feature_names[] = "avx2 avx_vnni avx512bw avx512 avx512_bf16";

EXPORT int cpu_features(void) {
    int avx2 = HAS("avx2") && HAS("fma");
    int avx512bw = HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    int avx512 = avx512bw && HAS("avx512vbmi") && HAS("avx512vnni");
    unsigned newer = 0, unused;  // older compilers have no names for these
    __get_cpuid_count(7, 1, &newer, &unused, &unused, &unused);
    int avx_vnni = avx2 && (newer >> 4 & 1);
    int avx512_bf16 = avx512 && (newer >> 5 & 1);
    return avx2 | avx_vnni << 1 | avx512bw << 2 | avx512 << 3 | avx512_bf16 << 4;
}

#else
EXPORT const char feature_names[] = "dotprod";

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
EXPORT int cpu_features(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined(__aarch64__) && defined(__APPLE__)
EXPORT int cpu_features(void) { return 1; }
#else
EXPORT int cpu_features(void) { return 0; }
#endif
#endif
