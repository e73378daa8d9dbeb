// RMSNorm and the gradient of its input, and LayerNorm.
#include "formats.h"

ARGUMENTS(Norm,
    const float *x;  // [rows, width]
    i64 rows, width, row_stride;
    Dense weight;  // [streams, width], whose rows serve those of x in turn; ones if absent
    i64 streams;
    double eps, offset;
    const float *grad;  // NULL in the forward pass
    float *out;         // or x's gradient
);

INLINE vec gain_at(Format format, const Norm *a, i64 i) {
    if (!a->weight.data) return splat(1 + (float)a->offset);
    return load_dense_some(format, a->weight.data, i, a->width - i) + (float)a->offset;
}

INLINE void norm_row(Format format, Norm a, i64 row) {
    if (a.streams > 1) a.weight.data += row % a.streams * a.width * element_bytes(format);
    const float *x = a.x + row * a.row_stride;
    const float *grad = a.grad ? a.grad + row * a.width : NULL;
    vec squares = {0}, overlap = {0};
    EACH_VECTOR(i, a.width) {
        vec value = load_some(x + i, a.width - i, 0);
        squares += value * value;
        if (grad) overlap += value * load_some(grad + i, a.width - i, 0) * gain_at(format, &a, i);
    }
    float inverse_rms = 1 / sqrtf(sum(squares) / a.width + (float)a.eps);
    float along = sum(overlap) * inverse_rms / a.width;  // the part of the gradient that lies along x
    EACH_VECTOR(i, a.width) {
        vec normed = load_some(x + i, a.width - i, 0) * inverse_rms;
        vec gain = gain_at(format, &a, i);
        vec result = normed * gain;
        if (grad) result = inverse_rms * (load_some(grad + i, a.width - i, 0) * gain - normed * along);
        store_some(a.out + row * a.width + i, a.width - i, result);
    }
}

KERNEL(rms_norm, Norm, if_known(is_dense(a->weight.format), row_tasks(a->rows, a->width))) {
    EACH_ROW(row, task, a->rows, a->width) WITH_DENSE_FORMAT(a->weight.format, norm_row, *a, row);
}

ARGUMENTS(LayerNorm,
    const float *x;  // [rows, width]
    i64 rows, width, row_stride;
    Dense weight, bias;  // [width]
    double eps;
    float *out;
);

KERNEL(layer_norm, LayerNorm,
       if_known(is_dense(a->weight.format) && is_dense(a->bias.format), row_tasks(a->rows, a->width))) {
    const i64 width = a->width;
    EACH_ROW(row, task, a->rows, width) {
        const float *x = a->x + row * a->row_stride;
        vec total = {0}, squares = {0};
        EACH_VECTOR(i, width) total += load_some(x + i, width - i, 0);
        const float mean = sum(total) / width;
        EACH_VECTOR(i, width) {
            const vec centred = load_some(x + i, width - i, mean) - mean;
            squares += centred * centred;
        }
        const float inverse_rms = 1 / sqrtf(sum(squares) / width + (float)a->eps);
        EACH_VECTOR(i, width) {
            const vec normed = (load_some(x + i, width - i, 0) - mean) * inverse_rms;
            const vec weight = load_dense_some(a->weight.format, a->weight.data, i, width - i);
            const vec bias = load_dense_some(a->bias.format, a->bias.data, i, width - i);
            store_some(a->out + row * width + i, width - i, normed * weight + bias);
        }
    }
}
