/* Reading the weights, from a file or from memory. */

#define TW_CHUNK ((size_t)256 << 10) /* hashed while the copy has left it in the cache */

typedef struct tw_source {
    const char *name; /* for messages */
    FILE *file;
    const char *memory; /* if there is no file */
    uint64_t bytes;
} tw_source;

static int tw_read(const tw_source *source, uint64_t offset, void *to, size_t bytes) {
    if (source->file)
        return !tw_seek(source->file, offset, SEEK_SET) && fread(to, 1, bytes, source->file) == bytes;
    memcpy(to, source->memory + offset, bytes);
    return 1;
}

static tw_status tw_unreadable(const char *name, tw_error *error) {
    return tw_fail(error, TW_BAD_WEIGHTS,
        "cannot read the weights '%s': %s. Keep " TW_WEIGHTS_NAME
        " beside the library, or beside the program if it is linked statically, or give weights_path.",
        name, errno ? strerror(errno) : "it changed while it was read");
}

/* Copied and not mapped: weights want huge pages, and must outlive changes to the file. */
static tw_status tw_copy_section(
    const tw_source *source, size_t section, tw_pages *weights, tw_error *error) {
    const struct tw_section *part = &tw_sections[section];
    tw_hash hash = tw_hash_start();
    *weights = tw_pages_create(part->bytes);
    if (!weights->start)
        return tw_fail(error, TW_OUT_OF_MEMORY, "out of memory for %zu bytes of weights.", part->bytes);
    for (size_t at = 0; at < part->bytes; at += TW_CHUNK) {
        size_t bytes = part->bytes - at < TW_CHUNK ? part->bytes - at : TW_CHUNK;
        errno = 0;
        if (!tw_read(source, part->offset + at, weights->start + at, bytes))
            return tw_unreadable(source->name, error);
        tw_hash_stripes(&hash, weights->start + at, bytes);
    }
    return tw_check_section(source->name, section, &hash, error);
}

static tw_status tw_load_from(const tw_source *source, size_t section, tw_pages *weights, tw_error *error) {
    char header[TW_HEADER_BYTES];
    errno = 0;
    if (!tw_read(source, 0, header, source->bytes < sizeof header ? (size_t)source->bytes : sizeof header))
        return tw_unreadable(source->name, error);
    tw_status status = tw_check_header(source->name, header, source->bytes, error);
    return status ? status : tw_copy_section(source, section, weights, error);
}

static tw_status tw_load_file(const char *path, size_t section, tw_pages *weights, tw_error *error) {
    tw_source source = {path, tw_open(path), NULL, 0};
    if (!source.file) return tw_unreadable(path, error);
    setvbuf(source.file, NULL, _IONBF, 0);
    int64_t bytes = tw_seek(source.file, 0, SEEK_END) ? -1 : tw_tell(source.file);
    source.bytes = (uint64_t)bytes;
    tw_status status =
        bytes < 0 ? tw_unreadable(path, error) : tw_load_from(&source, section, weights, error);
    fclose(source.file);
    return status;
}

static tw_status tw_load_weights(
    const tw_options *options, size_t section, tw_pages *weights, tw_error *error) {
    tw_source memory = {"options.weights", NULL, options->weights, options->weights_bytes};
    tw_status status;
    *weights = (tw_pages){NULL, NULL, 0};
    if (options->weights) {
        status = tw_load_from(&memory, section, weights, error);
    } else if (options->weights_path) {
        status = tw_load_file(options->weights_path, section, weights, error);
    } else if (!tw_sections[section].bytes) { /* so a kernel needs no file */
        status = tw_copy_section(&memory, section, weights, error);
    } else {
        char *path = tw_beside_code(TW_WEIGHTS_NAME);
        status = path
            ? tw_load_file(path, section, weights, error)
            : tw_fail(error, TW_BAD_WEIGHTS, "cannot tell what folder this code is in. Give weights_path.");
        free(path);
    }
    if (status) {
        tw_pages_destroy(*weights);
        *weights = (tw_pages){NULL, NULL, 0};
    }
    return status;
}
