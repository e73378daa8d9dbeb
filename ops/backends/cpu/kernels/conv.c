// The causal convolution with SiLU, and its gradients. A task takes some channels of one entry through all its tokens.
#include "recurrence.h"

#define MOST_TAPS 8
#define LONGEST_REACH 32  // tokens, from the first tap to the last
#define STRIP 512    // channels in a task
#define LOOK_AHEAD 2  // tokens. A strip's rows lie too far apart for the processor to foresee them.

EXPORT const i64 most_taps = MOST_TAPS, longest_reach = LONGEST_REACH;

ARGUMENTS(Conv,
    Sequences sequences;  // a state is [reach, channels]: the latest inputs, oldest first
    const float *x;       // [batch, length, channels]; strides are in floats
    i64 batch_stride, token_stride;
    Dense weight;  // [channels, taps]
    i64 channels, taps, dilation;
    const float *grad;   // NULL in the forward pass
    float *out;          // or x's gradient
    float *weight_grad;  // [batch, taps, channels], for the caller to sum
);

typedef struct {
    float weights[MOST_TAPS][STRIP], weight_grads[MOST_TAPS][STRIP];
    float stored[MOST_TAPS * STRIP];  // the weights as they lie in memory
    float zeros[STRIP];               // what a tap meets before an example's first token
    float discarded[STRIP];           // and where its gradient goes
    i64 first, width;                 // the channels
} Strip;

static void read_weights(const Conv *a, Strip *s) {
    widen_row(a->weight.format, (Row){.data = a->weight.data}, s->first * a->taps, s->width * a->taps, s->stored);
    i64 done = 0;
    for (; a->taps == 4 && done + LANES <= s->width; done += LANES) {
        vec v[4];
        UNROLLED for (int i = 0; i < 4; i++) v[i] = load(s->stored + 4 * done + i * LANES);
        const vec even[2] = {even_lanes(v[0], v[1]), even_lanes(v[2], v[3])};
        const vec odd[2] = {odd_lanes(v[0], v[1]), odd_lanes(v[2], v[3])};
        store(s->weights[0] + done, even_lanes(even[0], even[1]));
        store(s->weights[1] + done, even_lanes(odd[0], odd[1]));
        store(s->weights[2] + done, odd_lanes(even[0], even[1]));
        store(s->weights[3] + done, odd_lanes(odd[0], odd[1]));
    }
    for (; done < ceil_div(s->width, LANES) * LANES; done++)
        for (i64 tap = 0; tap < a->taps; tap++)
            s->weights[tap][done] = done < s->width ? s->stored[done * a->taps + tap] : 0;
}

INLINE vec tap_sum(const i64 taps, const i64 dilation, const Strip *s, const float *const *met, i64 i, i64 left) {
    vec total = {0};
    for (i64 tap = 0; tap < taps; tap++)
        total = madd(load(s->weights[tap] + i), load_some(met[tap * dilation] + i, left, 0), total);
    return total;
}

// `met` has the latest rows of x, oldest first. A tap meets met[tap * dilation].
INLINE void forward_token(const i64 taps, const i64 dilation, const Strip *s, const float *const *met, i64 ahead,
                          float *out) {
    const i64 width = s->width;
    EACH_VECTOR(i, width) {
        __builtin_prefetch(met[(taps - 1) * dilation] + ahead + i);
        const vec total = tap_sum(taps, dilation, s, met, i, width - i);
        store_some(out + i, width - i, total * sigmoid(total));
    }
}

INLINE void backward_token(const i64 taps, const i64 dilation, Strip *s, const float *const *met, const float *grad,
                           float *const *met_grads) {
    const i64 width = s->width;
    EACH_VECTOR(i, width) {
        const i64 left = width - i;
        const vec total = tap_sum(taps, dilation, s, met, i, left);
        const vec step = sigmoid(total);
        const vec total_grad = load_some(grad + i, left, 0) * step * (1 + total * (1 - step));
        for (i64 tap = 0; tap < taps; tap++) {
            float *weight_grad = s->weight_grads[tap] + i;
            float *met_grad = met_grads[tap * dilation] + i;
            store(weight_grad, madd(total_grad, load_some(met[tap * dilation] + i, left, 0), load(weight_grad)));
            const vec so_far = tap == taps - 1 ? splat(0) : load_some(met_grad, left, 0);
            store_some(met_grad, left, madd(total_grad, load(s->weights[tap] + i), so_far));
        }
    }
}

INLINE void convolve_entry(const i64 taps, const i64 dilation, const Conv *a, Strip *s, i64 entry) {
    const Sequences *sequences = &a->sequences;
    const i64 reach = (taps - 1) * dilation;
    const Slots slots = slots_of(sequences, entry, reach * a->channels, s->first);
    const float *met[LONGEST_REACH + 1];
    float *met_grads[LONGEST_REACH + 1];
    for (i64 row = 0; row < reach; row++) {
        met[row] = slots.before ? slots.before + row * a->channels : s->zeros;
        met_grads[row] = s->discarded;
    }

    for (i64 token = 0; token < sequences->length; token++) {
        const i64 place = (entry * sequences->length + token) * a->channels + s->first;
        if (begins_example(sequences, entry, token)) {
            for (i64 row = 0; row < reach; row++) {
                met[row] = s->zeros;
                met_grads[row] = s->discarded;
            }
        }
        if (!is_real(sequences, entry, token)) {
            memset(a->out + place, 0, s->width * sizeof(float));
            continue;
        }
        met[reach] = a->x + entry * a->batch_stride + token * a->token_stride + s->first;
        met_grads[reach] = a->out + place;
        const i64 ahead = token + LOOK_AHEAD < sequences->length ? LOOK_AHEAD * a->token_stride : 0;
        if (a->grad) backward_token(taps, dilation, s, met, a->grad + place, met_grads);
        else forward_token(taps, dilation, s, met, ahead, a->out + place);
        for (i64 row = 0; row < reach; row++) {
            met[row] = met[row + 1];
            met_grads[row] = met_grads[row + 1];
        }
    }

    for (i64 row = 0; slots.after && row < reach; row++)  // oldest first, in case the two slots are one
        memmove(slots.after + row * a->channels, met[row], s->width * sizeof(float));
}

KERNEL(causal_conv, Conv, if_known(is_dense(a->weight.format), a->sequences.batch * ceil_div(a->channels, STRIP))) {
    const i64 strips = ceil_div(a->channels, STRIP);
    Strip *s = scratch;
    s->first = task % strips * STRIP;
    s->width = min(STRIP, a->channels - s->first);
    memset(s->zeros, 0, sizeof s->zeros);
    read_weights(a, s);
    EACH_ENTRY_IN_ROW(entry, &a->sequences, task / strips) {
        if (a->grad) memset(s->weight_grads, 0, sizeof s->weight_grads);
        if (a->taps == 4 && a->dilation == 1) convolve_entry(4, 1, a, s, entry);
        else convolve_entry(a->taps, a->dilation, a, s, entry);
        for (i64 tap = 0; a->grad && tap < a->taps; tap++) {
            float *to = a->weight_grad + (entry * a->taps + tap) * a->channels + s->first;
            memcpy(to, s->weight_grads[tap], s->width * sizeof(float));
        }
    }
}
