// In place of processor.c: every x86 set, whatever this processor has.
#include <stddef.h>

#include "library.h"

Perform perform_avx2, perform_avx2_zen, perform_avx_vnni, perform_avx512_vnni;

const char *seqdraft_set(int index) {
    return (const char *[]){"avx2", "avx2_zen", "avx_vnni", "avx512_vnni", NULL}[index];
}

Perform *perform_of(int index) {
    return (Perform *[]){perform_avx2, perform_avx2_zen, perform_avx_vnni, perform_avx512_vnni}[index];
}
