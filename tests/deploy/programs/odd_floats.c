/* Makes a program round upwards and trap on NaN, and fail if it no longer rounds upwards at its end. */
#define _GNU_SOURCE
#include <fenv.h>
#include <unistd.h>

__attribute__((constructor)) static void before(void) {
    fesetround(FE_UPWARD);
    feenableexcept(FE_INVALID);
}

__attribute__((destructor)) static void after(void) {
    volatile float seven = 7;
    if (seven / 10 == 0.7f) _exit(3);
}
