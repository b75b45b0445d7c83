/* All that the common runtime asks of the operating system: memory, locks and files. */

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#define TW_PAGE ((size_t)4096)
#define TW_HUGE_PAGE ((size_t)2 << 20)

static size_t tw_round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static char *tw_align(void *start, size_t unit) { return (char *)start + (0 - (uintptr_t)start) % unit; }

static tw_pages tw_pages_create(size_t bytes) {
    tw_pages pages = {NULL, NULL, 0};
    if (bytes > PTRDIFF_MAX) return pages;
#ifdef __linux__
    if (bytes >= TW_HUGE_PAGE / 2) { /* The kernel gives huge pages only to whole, aligned ones. */
        size_t length = tw_round_up(bytes, TW_HUGE_PAGE), mapped = length + TW_HUGE_PAGE;
        void *mapping = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (mapping == MAP_FAILED) return pages;
        pages = (tw_pages){tw_align(mapping, TW_HUGE_PAGE), mapping, mapped};
        madvise(pages.start, length, MADV_HUGEPAGE);
        return pages;
    }
#endif
    pages.mapping = calloc(1, bytes + TW_PAGE);
    if (pages.mapping) pages.start = tw_align(pages.mapping, TW_PAGE);
    return pages;
}

static void tw_pages_destroy(tw_pages pages) {
#ifdef __linux__
    if (pages.mapped) {
        munmap(pages.mapping, pages.mapped);
        return;
    }
#endif
    free(pages.mapping);
}

/* A new path, for `name` in the folder of `file`. */
static char *tw_sibling(const char *file, const char *separators, const char *name) {
    size_t kept = strlen(file);
    while (kept && !strchr(separators, file[kept - 1])) kept--;
    char *path = malloc(kept + strlen(name) + 1);
    if (path) strcpy((char *)memcpy(path, file, kept) + kept, name);
    return path;
}

#ifdef _WIN32

typedef SRWLOCK tw_lock;
static void tw_lock_create(tw_lock *lock) { InitializeSRWLock(lock); }
static void tw_lock_take(tw_lock *lock) { AcquireSRWLockExclusive(lock); }
static void tw_lock_give(tw_lock *lock) { ReleaseSRWLockExclusive(lock); }
static void tw_lock_destroy(tw_lock *lock) { (void)lock; }

#define TW_LONGEST_PATH 32768
#define tw_seek _fseeki64
#define tw_tell _ftelli64

static FILE *tw_open(const char *path) {
    wchar_t *wide = malloc(TW_LONGEST_PATH * sizeof *wide);
    errno = wide ? EINVAL : ENOMEM;
    int converted =
        wide && MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, TW_LONGEST_PATH);
    FILE *file = converted ? _wfopen(wide, L"rbN") : NULL;
    free(wide);
    return file;
}

static char *tw_beside_code(const char *name) {
    HMODULE module;
    DWORD how = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    wchar_t *wide = malloc(TW_LONGEST_PATH * sizeof *wide);
    char *file = malloc(3 * TW_LONGEST_PATH), *path = NULL;
    if (wide && file && GetModuleHandleExW(how, (LPCWSTR)(const void *)tw_inputs, &module) &&
        GetModuleFileNameW(module, wide, TW_LONGEST_PATH) &&
        WideCharToMultiByte(CP_UTF8, 0, wide, -1, file, 3 * TW_LONGEST_PATH, NULL, NULL))
        path = tw_sibling(file, "\\/", name);
    free(wide);
    free(file);
    return path;
}

#else

typedef pthread_mutex_t tw_lock;
static void tw_lock_create(tw_lock *lock) { pthread_mutex_init(lock, NULL); }
static void tw_lock_take(tw_lock *lock) { pthread_mutex_lock(lock); }
static void tw_lock_give(tw_lock *lock) { pthread_mutex_unlock(lock); }
static void tw_lock_destroy(tw_lock *lock) { pthread_mutex_destroy(lock); }

#define tw_seek fseeko
#define tw_tell ftello

static FILE *tw_open(const char *path) { return fopen(path, "rbe"); }

#ifdef __APPLE__
static char *tw_beside_code(const char *name) {
    Dl_info found;
    return dladdr(tw_inputs, &found) && found.dli_fname ? tw_sibling(found.dli_fname, "/", name) : NULL;
}
#else
/* Not by dladdr, which repeats the path that was loaded: that may be relative to a directory since left. */
static char *tw_beside_code(const char *name) {
    FILE *maps = tw_open("/proc/self/maps");
    if (!maps) return NULL;
    char *line = NULL, *path = NULL;
    size_t room = 0;
    uintptr_t here = (uintptr_t)tw_beside_code;
    while (!path && getline(&line, &room, maps) > 0) {
        unsigned long start, end;
        if (sscanf(line, "%lx-%lx", &start, &end) == 2 && start <= here && here < end && strchr(line, '/'))
            path = tw_sibling(strchr(line, '/'), "/", name);
    }
    free(line);
    fclose(maps);
    return path;
}
#endif
#endif
