/* Creates an instance of each library at the same moment: at_once LIBRARY... */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "model.h"

#define FIND(f) ((__typeof__(&model_##f))dlsym(library, "model_" #f))

static pthread_barrier_t ready;

static void *create(void *library) {
    model_instance *instance;
    model_error error;
    pthread_barrier_wait(&ready);
    puts(FIND(create)(NULL, &instance, &error) ? error.message : "created");
    FIND(destroy)(instance);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[argc];
    pthread_barrier_init(&ready, NULL, argc - 1);
    for (int k = 1; k < argc; k++) pthread_create(&threads[k], NULL, create, dlopen(argv[k], RTLD_NOW));
    for (int k = 1; k < argc; k++) pthread_join(threads[k], NULL);
    return 0;
}
