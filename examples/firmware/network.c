/* The forward and backward passes, which are the application's and not firmstep's. To give the same
 * bits everywhere they call no libm function, and are compiled with -ffp-contract=off. */
#include "network.h"

typedef struct activations {
    float input[PIXELS], hidden[HIDDEN], logits[CLASSES];
    unsigned best;
} activations;

static float dot(const float *a, const float *b, size_t count) {
    float sum = 0;
    for (size_t i = 0; i < count; ++i) {
        sum += a[i] * b[i];
    }
    return sum;
}

static void add_scaled(float *to, const float *from, float scale, size_t count) {
    for (size_t i = 0; i < count; ++i) {
        to[i] += scale * from[i];
    }
}

/* About e^x for x <= 0, as (1 - x / 256)^-256. */
static float exponential(float x) {
    float power = 1 / (1 - x / 256);
    for (int i = 0; i < 8; ++i) {
        power *= power;
    }
    return power;
}

static void forward(const network *weights, const digit *image, activations *a) {
    for (size_t i = 0; i < PIXELS; ++i) {
        a->input[i] = (float)image->pixels[i] / 16;
    }
    for (size_t h = 0; h < HIDDEN; ++h) {
        const float x = dot(weights->hidden_weight[h], a->input, PIXELS) + weights->hidden_bias[h];
        a->hidden[h] = x > 0 ? x : 0;
    }
    a->best = 0;
    for (unsigned c = 0; c < CLASSES; ++c) {
        a->logits[c] = dot(weights->output_weight[c], a->hidden, HIDDEN) + weights->output_bias[c];
        a->best = a->logits[c] > a->logits[a->best] ? c : a->best;
    }
}

unsigned classify(const network *weights, const digit *image) {
    activations a;
    forward(weights, image, &a);
    return a.best;
}

void add_gradient(const network *weights, const digit *image, float scale, network *gradient) {
    activations a;
    forward(weights, image, &a);
    float odds[CLASSES], total = 0;
    for (size_t c = 0; c < CLASSES; ++c) {
        total += odds[c] = exponential(a.logits[c] - a.logits[a.best]);
    }
    float d_hidden[HIDDEN] = {0};
    for (size_t c = 0; c < CLASSES; ++c) {
        const float d_logit = scale * (odds[c] / total - (float)(c == image->label));
        gradient->output_bias[c] += d_logit;
        add_scaled(gradient->output_weight[c], a.hidden, d_logit, HIDDEN);
        add_scaled(d_hidden, weights->output_weight[c], d_logit, HIDDEN);
    }
    for (size_t h = 0; h < HIDDEN; ++h) {
        if (a.hidden[h] > 0) {
            gradient->hidden_bias[h] += d_hidden[h];
            add_scaled(gradient->hidden_weight[h], a.input, d_hidden[h], PIXELS);
        }
    }
}
