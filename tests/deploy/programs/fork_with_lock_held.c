/* Forks just when a run has taken its lock, as another thread might. Link with --wrap=pthread_mutex_lock. */
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

static model_instance *instance;
static int armed, status = -1;

static int look_up(void) {
    int64_t ids[] = {2}, shape[] = {1};
    const model_port *port;
    model_tensor input, output;
    if (model_input(0, &port, NULL) || model_wrap(port, ids, shape, &input, NULL)) return -1;
    if (model_run_allocating(instance, &input, 1, &output, 1, NULL)) return -1;
    return (int)((float *)output.data)[0];
}

int __real_pthread_mutex_lock(pthread_mutex_t *mutex);

int __wrap_pthread_mutex_lock(pthread_mutex_t *mutex) {
    int result = __real_pthread_mutex_lock(mutex);
    if (armed) {
        armed = 0;
        if (!fork()) {
            alarm(60);
            _exit(look_up());
        }
        wait(&status);
    }
    return result;
}

int main(void) {
    if (model_create(NULL, &instance, NULL)) return 1;
    armed = 1;
    int ours = look_up();
    printf("%d %d\n", ours, WIFEXITED(status) ? WEXITSTATUS(status) : -1);
    return 0;
}
