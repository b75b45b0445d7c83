/* What this CPU can run, how it treats floats, and how many threads this process can keep busy. */

#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined __linux__
#include <sched.h>
#include <sys/auxv.h>
#endif

/* An instruction set. On x86, `word` is one of cpuid's four answers to a leaf, and the system must save the
 * registers of `state`. On Arm, it is the number of one of Linux's hardware capability words. */
typedef struct tw_feature {
    const char *name, *macos_name;
    uint32_t leaf, subleaf, word, bit, state;
} tw_feature;

#ifdef __APPLE__
static int tw_sysctl(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}
#endif

#ifdef __x86_64__
static uint32_t tw_cpuid(uint32_t leaf, uint32_t subleaf, uint32_t word) {
    uint32_t words[4];
    __asm__("cpuid"
        : "=a"(words[0]), "=b"(words[1]), "=c"(words[2]), "=d"(words[3])
        : "a"(leaf), "c"(subleaf));
    return words[word];
}

static int tw_saves(uint32_t state) {
    uint32_t saved, high;
    if (!(tw_cpuid(1, 0, 2) >> 27 & 1)) return 0; /* or xgetbv would fault */
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
#ifdef __APPLE__
    if (tw_sysctl("hw.optional.avx512f")) saved |= 0xE0; /* which macOS turns on only at first use */
#endif
    return (saved & state) == state;
}

static int tw_has(const tw_feature *feature) {
    if (tw_cpuid(feature->leaf & 0x80000000u, 0, 0) < feature->leaf) return 0;
    if (feature->subleaf && tw_cpuid(feature->leaf, 0, 0) < feature->subleaf) return 0;
    if (!(tw_cpuid(feature->leaf, feature->subleaf, feature->word) >> feature->bit & 1)) return 0;
    return !feature->state || tw_saves(feature->state);
}
#elif defined __APPLE__
static int tw_has(const tw_feature *feature) {
    return !feature->macos_name || tw_sysctl(feature->macos_name);
}
#else
static int tw_has(const tw_feature *feature) {
    return getauxval(feature->word == 1 ? AT_HWCAP : AT_HWCAP2) >> feature->bit & 1;
}
#endif

/* Sets how floats round, flush and trap, and returns how they did. New threads inherit the mode. */
#ifdef __x86_64__
#define TW_PLAIN_FLOATS 0x1F80
static uint64_t tw_swap_float_mode(uint64_t mode) {
    uint32_t before, after = (uint32_t)mode;
    __asm__ volatile("stmxcsr %0; ldmxcsr %1" : "=m"(before) : "m"(after) : "memory");
    return before;
}
#else
#define TW_PLAIN_FLOATS 0
static uint64_t tw_swap_float_mode(uint64_t mode) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
#endif

#ifdef _WIN32
static int64_t tw_process(void) { return 0; }

static int64_t tw_available_threads(void) {
    DWORD_PTR ours, all;
    int known = GetProcessAffinityMask(GetCurrentProcess(), &ours, &all) && ours;
    return known ? __builtin_popcountll(ours) : (int64_t)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}
#else
static int64_t tw_process(void) { return getpid(); }

#ifdef __APPLE__
static int64_t tw_available_threads(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
#else
/* The first numbers of a control group's file, for those of them that are there. */
static void tw_read_group(const char *mount, const char *group, const char *name, long *first, long *second) {
    char path[4096];
    int fits = snprintf(path, sizeof path, "/sys/fs/cgroup%s%s/%s", mount, group, name) < (int)sizeof path;
    FILE *file = fits ? tw_open(path) : NULL;
    if (!file) return;
    if (fscanf(file, "%ld %ld", first, second) < 1) *first = 0;
    fclose(file);
}

/* As in runtime/host.py: the least quota, in whole cores, of a group and its ancestors. */
static int64_t tw_within_quota(int64_t cores, int unified, char *group) {
    for (char *last = group; last;) {
        long quota = 0, period = 0, none;
        if (unified) {
            tw_read_group("", group, "cpu.max", &quota, &period);
        } else {
            tw_read_group("/cpu", group, "cpu.cfs_quota_us", &quota, &none);
            tw_read_group("/cpu", group, "cpu.cfs_period_us", &period, &none);
        }
        if (quota > 0 && period > 0 && quota / period < cores) cores = quota / period;
        if ((last = strrchr(group, '/'))) *last = 0;
    }
    return cores;
}

static int64_t tw_available_threads(void) {
    cpu_set_t allowed;
    int64_t cores =
        sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    FILE *groups = tw_open("/proc/self/cgroup");
    if (!groups) return cores;
    for (char line[4096]; fgets(line, sizeof line, groups);) { /* number:controllers:group */
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group) continue;
        group[strcspn(group, "\n")] = 0;
        int unified = group == controllers + 1;
        *controllers = *group = ',';
        const char *listed = strstr(controllers, ",cpu,");
        if (unified || (listed && listed < group)) cores = tw_within_quota(cores, unified, group + 1);
    }
    fclose(groups);
    return cores;
}
#endif
#endif

/* One of the programs that a library chooses among. cpu_engine.py writes the table. */
typedef struct tw_variant {
    int32_t (*entry)(void *context, void *constants, void *arena, void **tensors);
    const tw_feature *features; /* up to one with no name */
    const char *const *failures;
    size_t arena_bytes, scratch_bytes, blocks;
    int64_t threads;
} tw_variant;
