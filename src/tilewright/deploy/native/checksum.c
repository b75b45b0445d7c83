/* Whether weights are this model's, and whole. source.py gives the format. Nothing here calls the system. */

#define TW_WEIGHTS_NAME TW_NAME ".weights"
#define TW_HEADER_BYTES (sizeof tw_weights_header - 1)
#define TW_COPY_AGAIN " Use the " TW_WEIGHTS_NAME " that was exported with this code."

static const uint64_t tw_primes[] = {
    0x9E3779B185EBCA87u, 0xC2B2AE3D27D4EB4Fu, 0x165667B19E3779F9u, 0x85EBCA77C2B2AE63u};

static uint64_t tw_rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

static uint64_t tw_mix(uint64_t sum, uint64_t word) {
    return tw_rotate(sum + word * tw_primes[1], 31) * tw_primes[0];
}

/* XXH64 with a seed of 0, for data that is one or more whole stripes of 32 bytes. */
typedef struct tw_hash {
    uint64_t sums[4];
} tw_hash;

static tw_hash tw_hash_start(void) {
    return (tw_hash){{tw_primes[0] + tw_primes[1], tw_primes[1], 0, 0 - tw_primes[0]}};
}

static void tw_hash_stripes(tw_hash *hash, const char *data, size_t bytes) {
    uint64_t *sums = hash->sums, a = sums[0], b = sums[1], c = sums[2], d = sums[3], words[4];
    for (size_t at = 0; at < bytes; at += sizeof words) {
        memcpy(words, data + at, sizeof words);
        a = tw_mix(a, words[0]), b = tw_mix(b, words[1]), c = tw_mix(c, words[2]), d = tw_mix(d, words[3]);
    }
    sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
}

static uint64_t tw_hash_end(const uint64_t *sums, uint64_t bytes) {
    uint64_t hash =
        tw_rotate(sums[0], 1) + tw_rotate(sums[1], 7) + tw_rotate(sums[2], 12) + tw_rotate(sums[3], 18);
    for (int i = 0; i < 4; i++) hash = (hash ^ tw_mix(0, sums[i])) * tw_primes[0] + tw_primes[3];
    hash += bytes;
    hash = (hash ^ hash >> 33) * tw_primes[1];
    hash = (hash ^ hash >> 29) * tw_primes[2];
    return hash ^ hash >> 32;
}

/* `header` is the start of something called `name`, which has so many bytes in all. */
static tw_status tw_check_header(const char *name, const char *header, uint64_t bytes, tw_error *error) {
    size_t present = bytes < TW_HEADER_BYTES ? (size_t)bytes : TW_HEADER_BYTES;
    if (memcmp(header, tw_weights_header, present < TW_MAGIC_BYTES ? present : TW_MAGIC_BYTES))
        return tw_fail(error, TW_BAD_WEIGHTS, "'%s' does not hold Tilewright weights." TW_COPY_AGAIN, name);
    if (memcmp(header, tw_weights_header, present))
        return tw_fail(error, TW_BAD_WEIGHTS,
            "'%s' holds the weights of another model, or of another export." TW_COPY_AGAIN, name);
    if (bytes != TW_WEIGHTS_BYTES)
        return tw_fail(error, TW_BAD_WEIGHTS,
            "'%s' is %s: it has %llu bytes and should have %llu." TW_COPY_AGAIN, name,
            bytes < TW_WEIGHTS_BYTES ? "truncated" : "damaged", (unsigned long long)bytes,
            (unsigned long long)TW_WEIGHTS_BYTES);
    return TW_OK;
}

/* `hash` has taken all of the section. */
static tw_status tw_check_section(const char *name, size_t section, const tw_hash *hash, tw_error *error) {
    const struct tw_section *part = &tw_sections[section];
    if (!part->bytes || tw_hash_end(hash->sums, part->bytes) == part->checksum) return TW_OK;
    return tw_fail(error, TW_BAD_WEIGHTS, "'%s' is damaged: its checksum is wrong." TW_COPY_AGAIN, name);
}
