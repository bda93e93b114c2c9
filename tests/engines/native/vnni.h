// The instructions past AVX2 that the sets use, as Intel's manual defines them, since qemu has none of them.
#include <immintrin.h>
#include <stdint.h>

static inline __attribute__((no_sanitize("address", "undefined"))) void dpbusd(void *sums, const void *a, const void *b,
                                                                             int bytes) {
    for (int at = 0; at < bytes; at++) ((int32_t *)sums)[at / 4] += ((const uint8_t *)a)[at] * ((const int8_t *)b)[at];
}

#define DPBUSD(sums, a, b)                        \
    ({                                            \
        __typeof__(sums) s = sums, x = a, y = b;  \
        dpbusd(&s, &x, &y, sizeof s);             \
        s;                                        \
    })
#define _mm256_dpbusd_avx_epi32 DPBUSD
#define _mm512_dpbusd_epi32 DPBUSD

#define DPWSSD(sums, a, b)                                                      \
    ({                                                                          \
        __typeof__(sums) s = sums, x = a, y = b;                                \
        int16_t first[sizeof s / 2], second[sizeof s / 2];                      \
        int32_t lanes[sizeof s / 4];                                            \
        memcpy(first, &x, sizeof s), memcpy(second, &y, sizeof s), memcpy(lanes, &s, sizeof s); \
        for (unsigned at = 0; at < sizeof s / 2; at++) lanes[at / 2] += first[at] * second[at]; \
        memcpy(&s, lanes, sizeof s);                                            \
        s;                                                                      \
    })
#define _mm256_dpwssd_avx_epi32 DPWSSD
#define _mm512_dpwssd_epi32 DPWSSD

#define _mm512_fmadd_ps(a, b, c)                                                                    \
    ({                                                                                              \
        __typeof__(c) fused_lanes = c;                                                              \
        for (int lane = 0; lane < 16; lane++) fused_lanes[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]); \
        fused_lanes;                                                                                \
    })
