// Which instruction sets this processor and its operating system can run.
#include <stddef.h>

#include "library.h"

typedef struct {
    const char *name;
    Perform *perform;
    bool (*present)(void);
} Set;

#ifdef __x86_64__
#include <cpuid.h>

Perform perform_avx512_vnni, perform_avx_vnni, perform_avx2_zen, perform_avx2;

enum { EAX, EBX, ECX, EDX, YMM_STATE = 0x06, ZMM_STATE = 0xe6, AMX_INT8 = 1 << 25 };

static bool has_bits(unsigned leaf, unsigned subleaf, int place, unsigned bits) {
    unsigned found[4];
    return __get_cpuid_count(leaf, subleaf, found + EAX, found + EBX, found + ECX, found + EDX) &&
           (found[place] & bits) == bits;
}

static bool system_saves(unsigned state) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & state) == state;
}

static bool has_avx2(void) {
    return has_bits(1, 0, ECX, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) && system_saves(YMM_STATE) &&
           has_bits(7, 0, EBX, bit_AVX2);
}

// AMD's family 17h, which is written as 15 + 8.
static bool is_early_zen(void) {
    unsigned maker[4], model[4];
    __cpuid(0, maker[EAX], maker[EBX], maker[ECX], maker[EDX]);
    __cpuid(1, model[EAX], model[EBX], model[ECX], model[EDX]);
    return has_avx2() && maker[EBX] == signature_AMD_ebx && (model[EAX] & 0x0ff00f00) == 0x00800f00;
}

static bool has_avx_vnni(void) { return has_avx2() && has_bits(7, 1, EAX, bit_AVXVNNI); }

static bool has_avx512_vnni(void) {
    return has_avx2() && system_saves(ZMM_STATE) && has_bits(7, 0, ECX, bit_AVX512VNNI) &&
           has_bits(7, 0, EBX, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

static bool has_amx(void) { return has_avx512_vnni() && has_bits(7, 0, EDX, AMX_INT8); }

static const Set SETS[] = {
    {"AVX-512 VNNI beside AMX", perform_avx512_vnni, has_amx},  // coverage.py leaves the encoder to ONNX Runtime's AMX
    {"AVX-512 VNNI", perform_avx512_vnni, has_avx512_vnni},
    {"AVX-VNNI", perform_avx_vnni, has_avx_vnni},
    {"AVX2 for Zen 1 and 2", perform_avx2_zen, is_early_zen},
    {"AVX2", perform_avx2, has_avx2},
};
#else
Perform perform_arm_dot;

#if defined(__APPLE__)
static bool has_arm_dot(void) { return true; }
#elif defined(_WIN32)
#include <windows.h>
static bool has_arm_dot(void) { return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE); }
#else
#include <sys/auxv.h>
static bool has_arm_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

static const Set SETS[] = {{"Arm dot products", perform_arm_dot, has_arm_dot}};
#endif

static const Set *present_set(int index) {
    for (size_t at = 0; at < sizeof SETS / sizeof *SETS; at++)
        if (SETS[at].present() && !index--) return &SETS[at];
    return NULL;
}

const char *seqdraft_set(int index) { return present_set(index) ? present_set(index)->name : NULL; }

Perform *perform_of(int index) { return present_set(index)->perform; }
