// Which instruction sets this processor has. Asked of the scalar build, which runs anywhere; build.py then chooses.
#include "kernel.h"

// cpu_features() sets bit i if the processor has the i-th of these.
#if defined(__x86_64__)
#include <cpuid.h>

EXPORT const char feature_names[] = "avx2 avx_vnni avx512bw avx512 avx512_bf16";

#define AVX_REGISTERS 0x06
#define AVX512_REGISTERS 0xE6
#define ALL(word, bits) (((word) & (bits)) == (bits))

typedef struct {
    unsigned eax, ebx, ecx, edx;
} Leaf;

static Leaf cpuid(unsigned number, unsigned part) {
    Leaf leaf = {0};
    __get_cpuid_count(number, part, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

// Those that the operating system saves when it switches threads.
static unsigned usable_registers(void) {
    unsigned low = 0, high;
    if (cpuid(1, 0).ecx & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

EXPORT int cpu_features(void) {
    Leaf basic = cpuid(1, 0), extended = cpuid(7, 0), newer = cpuid(7, 1);
    unsigned registers = usable_registers();
    int avx2 = ALL(registers, AVX_REGISTERS) && ALL(basic.ecx, bit_FMA | bit_F16C) && ALL(extended.ebx, bit_AVX2);
    int avx512f = avx2 && ALL(registers, AVX512_REGISTERS) && ALL(extended.ebx, bit_AVX512F);
    int avx512bw = avx512f && ALL(extended.ebx, bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    int avx512 = avx512bw && ALL(extended.ecx, bit_AVX512VBMI | bit_AVX512VNNI);
    int avx_vnni = avx2 && (newer.eax >> 4 & 1);  // older compilers have no names for these two
    int avx512_bf16 = avx512 && (newer.eax >> 5 & 1);
    return avx2 | avx_vnni << 1 | avx512bw << 2 | avx512 << 3 | avx512_bf16 << 4;
}

#else
EXPORT const char feature_names[] = "dotprod";

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
EXPORT int cpu_features(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined(__aarch64__) && defined(_WIN32)
#include "system.h"
EXPORT int cpu_features(void) { return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) != 0; }
#elif defined(__aarch64__) && defined(__APPLE__)
EXPORT int cpu_features(void) { return 1; }
#else
EXPORT int cpu_features(void) { return 0; }
#endif
#endif
