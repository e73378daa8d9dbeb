// The hashes of n-grams. A task takes one entry through all its tokens.
#include "recurrence.h"

ARGUMENTS(Ngrams,
    Sequences sequences;  // a state is the latest ids less `end`, oldest first: [n - 1] of i64, each as two floats
    const i64 *ids;       // [batch, length]
    const i64 *multipliers, *sizes, *offsets;
    i64 n, heads, end;
    i64 *out;  // [batch, length, heads]
);

// `window` has the token itself last. Products wrap around, and a remainder is never negative, both as in torch.
static void hash_token(const Ngrams *a, const i64 *window, i64 *rows) {
    const i64 heads_each = a->heads / (a->n - 1);
    uint64_t hash = (uint64_t)(window[a->n - 1] + a->end) * a->multipliers[0];
    int has_ended = 0;
    for (i64 back = 1; back < a->n; back++) {
        const i64 met = has_ended ? 0 : window[a->n - 1 - back];
        has_ended = met == 0;
        hash ^= (uint64_t)(met + a->end) * a->multipliers[back];
        for (i64 head = (back - 1) * heads_each; head < back * heads_each; head++) {
            const i64 size = a->sizes[head];
            if (size <= 0) {
                rows[head] = -1;  // which no table has
                continue;
            }
            const i64 remainder = (i64)hash % size;
            rows[head] = (remainder < 0 ? remainder + size : remainder) + a->offsets[head];
        }
    }
}

KERNEL(hash_ngrams, Ngrams, if_known(a->n * sizeof(i64) <= SCRATCH_BYTES, a->sequences.batch)) {
    const Sequences *sequences = &a->sequences;
    const i64 state_bytes = (a->n - 1) * sizeof(i64);
    i64 *window = scratch;
    EACH_ENTRY_IN_ROW(entry, sequences, task) {
        const Slots slots = slots_of(sequences, entry, state_bytes / sizeof(float), 0);
        if (slots.before) memcpy(window, slots.before, state_bytes);
        else memset(window, 0, state_bytes);
        for (i64 token = 0; token < sequences->length; token++) {
            const i64 index = entry * sequences->length + token;
            if (begins_example(sequences, entry, token)) memset(window, 0, state_bytes);
            if (!is_real(sequences, entry, token)) {
                memset(a->out + index * a->heads, 0, a->heads * sizeof(i64));
                continue;
            }
            window[a->n - 1] = a->ids[index] - a->end;
            hash_token(a, window, a->out + index * a->heads);
            memmove(window, window + 1, state_bytes);
        }
        if (slots.after) memcpy(slots.after, window, state_bytes);
    }
}
