/* Does to a library what a test runner does: test_runner FOLDER ROUNDS COUNTS_THREADS
 *
 * A secondary thread loads it by a relative path, and the process then leaves that directory. Threads with
 * small stacks create, run and destroy instances, and share one more. Then it is unloaded, and all is done
 * again.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "model.h"

#define THREADS 4
#define MOST 16
#define REQUIRE(x) \
    ((x) ? (void)0 : (fprintf(stderr, "line %d: %s: %s\n", __LINE__, #x, error.message), exit(1)))
#define FIND(f) ((__typeof__(&model_##f))dlsym(library, "model_" #f))

static __thread model_error error;
static const char *folder;
static void *library;
static int rounds, counts_threads, started, finished;
static const model_description *about;
static model_instance *shared;
static model_tensor inputs[MOST];
static struct file {
    void *data;
    size_t bytes;
} files[3][MOST];

static struct file *read_file(int kind, size_t k) {
    static const char *const stems[] = {"in", "shape", "expected"};
    struct file *found = &files[kind][k];
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%zu.bin", folder, stems[kind], k);
    FILE *file = fopen(path, "rb");
    REQUIRE(file && !fseek(file, 0, SEEK_END));
    found->data = realloc(found->data, 1 + (found->bytes = ftell(file)));
    rewind(file);
    REQUIRE(fread(found->data, 1, found->bytes, file) == found->bytes && !fclose(file));
    return found;
}

static int count_entries(const char *path) {
    int count = 0;
    DIR *directory = opendir(path);
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

static void run(model_instance *instance) {
    model_tensor outputs[MOST];
    REQUIRE(
        !FIND(run_allocating)(instance, inputs, about->input_count, outputs, about->output_count, &error));
    for (size_t k = 0; k < about->output_count; k++)
        REQUIRE(!memcmp(outputs[k].data, files[2][k].data, files[2][k].bytes));
    REQUIRE(!FIND(release)(outputs, about->output_count));
}

static void *work(void *unused) {
    for (int round; (round = __atomic_fetch_add(&started, 1, __ATOMIC_RELAXED)) < rounds;) {
        model_instance *instance;
        model_options options = MODEL_DEFAULT_OPTIONS;
        options.threads = round % 4;
        REQUIRE(!FIND(create)(&options, &instance, &error));
        run(instance);
        run(shared);
        REQUIRE(!FIND(destroy)(instance));
        __atomic_fetch_add(&finished, 1, __ATOMIC_RELAXED);
    }
    return unused;
}

static void on_threads(int count, void *(*function)(void *), size_t stack) {
    pthread_t threads[THREADS];
    pthread_attr_t attributes;
    REQUIRE(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, stack));
    for (int k = 0; k < count; k++) REQUIRE(!pthread_create(&threads[k], &attributes, function, NULL));
    for (int k = 0; k < count; k++) REQUIRE(!pthread_join(threads[k], NULL));
    pthread_attr_destroy(&attributes);
}

static void *session(void *unused) {
    char path[4096];
    int home = open(".", O_RDONLY);
    snprintf(path, sizeof path, "%s/libmodel.so", folder);
    REQUIRE((library = dlopen(path, RTLD_NOW)) || !fputs(dlerror(), stderr));
    REQUIRE(!FIND(describe)(&about, &error) && about->input_count <= MOST && about->output_count <= MOST);
    for (size_t k = 0; k < about->input_count; k++) {
        const model_port *port;
        REQUIRE(!FIND(input)(k, &port, &error));
        REQUIRE(!FIND(wrap)(port, read_file(0, k)->data, read_file(1, k)->data, &inputs[k], &error));
    }
    for (size_t k = 0; k < about->output_count; k++) read_file(2, k);

    REQUIRE(!chdir("/") && !FIND(create)(NULL, &shared, &error));
    started = 0;
    on_threads(THREADS, work, 512 << 10); /* what macOS gives a secondary thread */
    REQUIRE(!FIND(destroy)(shared) && !dlclose(library) && !fchdir(home) && !close(home));
    REQUIRE(!dlopen(path, RTLD_NOW | RTLD_NOLOAD)); /* so it really has gone */
    return unused;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4);
    folder = argv[1], rounds = atoi(argv[2]), counts_threads = atoi(argv[3]);
    int threads = count_entries("/proc/self/task"), descriptors = count_entries("/proc/self/fd");
    for (int time = 0; time < 2; time++) {
        on_threads(1, session, 512 << 10);
        if (!counts_threads) continue;
        /* A thread is still listed for a moment after it has been joined. */
        for (int wait = 0; wait < 1000 && count_entries("/proc/self/task") != threads; wait++) usleep(10000);
        REQUIRE(count_entries("/proc/self/task") == threads && count_entries("/proc/self/fd") == descriptors);
    }
    printf("%d instances ran\n", finished);
    return 0;
}
