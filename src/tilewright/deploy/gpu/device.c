/* Whether a device can run the program, as runtime/gpu/driver.py decides it. */

#define TW_GPU_EXPORT_AGAIN "Export the model again with a target that describes this device."

/* A driver's threads and its link to the device stay with the parent, so a child that calls it hangs. */
static bool tw_gpu_is_forked(void) {
#ifdef _WIN32
    return false;
#else
    static pid_t first_user;
    pid_t ours = getpid(), known = 0;
    return !__atomic_compare_exchange_n(&first_user, &known, ours, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
        && known != ours;
#endif
}

static tw_status tw_gpu_check_not_forked(tw_error *error) {
    if (!tw_gpu_is_forked()) return TW_OK;
    return tw_fail(error, TW_NO_DEVICE, "cannot use the GPU in a process that was forked after its parent had "
        "used it. Fork before any model is created, or start the child with exec.");
}

static bool tw_gpu_is_tegra(int capability) { return capability == 87 || capability == 101 || capability == 110; }

/* A cubin also runs on later minor versions, unless it is for one chip, as sm_90a is, or meets Tegra. */
static bool tw_gpu_runs_on(const char *built, const char *present) {
    if (strncmp(built, "sm_", 3) || strncmp(present, "sm_", 3)) return !strcmp(built, present);
    int ours = atoi(built + 3), theirs = atoi(present + 3);
    bool exact = built[strlen(built) - 1] == 'a' || tw_gpu_is_tegra(ours) || tw_gpu_is_tegra(theirs);
    return exact ? ours == theirs : ours / 10 == theirs / 10 && ours <= theirs;
}

static void tw_gpu_check_template(tw_driver *d, const tw_gpu_limits *device, const tw_gpu_template *launch) {
    const tw_gpu_kernel *kernel = &tw_gpu_kernels[launch->kernel];
    const unsigned *threads = kernel->threads;
    const struct {
        const char *what;
        int64_t needed, limit;
    } needs[] = {
        {"threads in a block", threads[0] * threads[1] * threads[2], device->threads},
        {"threads along x", threads[0], device->block[0]},
        {"threads along y", threads[1], device->block[1]},
        {"threads along z", threads[2], device->block[2]},
        {"blocks along x", launch->grid[0], device->grid[0]},
        {"blocks along y", launch->grid[1], device->grid[1]},
        {"blocks along z", launch->grid[2], device->grid[2]},
        {"bytes of shared memory", kernel->shared_bytes, device->shared_bytes},
        {"arguments", launch->buffers + launch->sizes, device->arguments},
        {"threads in a warp", kernel->warp, device->warp},
    };
    for (size_t k = 0; k < sizeof needs / sizeof *needs; k++)
        if (needs[k].needed > needs[k].limit)
            TW_GPU_FAIL(d, TW_NO_DEVICE, "kernel '%s' needs %" PRId64 " %s, and %s allows %" PRId64 ". "
                TW_GPU_EXPORT_AGAIN, kernel->name, needs[k].needed, needs[k].what, device->name, needs[k].limit);
}

static void tw_gpu_check_device(tw_driver *d, const tw_gpu_limits *device) {
    if (!tw_gpu_runs_on(TW_GPU_ARCH, device->arch))
        TW_GPU_FAIL(d, TW_NO_DEVICE, "the model was built for %s, but %s is %s. " TW_GPU_EXPORT_AGAIN,
            TW_GPU_ARCH, device->name, device->arch);
    if (TW_GPU_NEEDS_FLOAT64 && !device->float64)
        TW_GPU_FAIL(d, TW_NO_DEVICE, "the model computes in float64, which %s lacks. Convert the model to "
            "float32, or choose another device.", device->name);
    for (int k = 0; k < TW_GPU_TEMPLATES; k++) tw_gpu_check_template(d, device, &tw_gpu_templates[k]);
}
