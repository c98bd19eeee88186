/* A network with one hidden layer, for 8 x 8 handwritten digits. */
#ifndef NETWORK_H
#define NETWORK_H

#include <stddef.h>
#include <stdint.h>

enum {
    PIXELS = 64,
    HIDDEN = 32,
    CLASSES = 10,
    TRAINING_DIGITS = 1440,
    HELD_OUT_DIGITS = 357
};

typedef struct digit {
    uint8_t pixels[PIXELS]; /* 0 to 16 */
    uint8_t label;
} digit;

/* Holds either weights or their gradients. */
typedef struct network {
    float hidden_weight[HIDDEN][PIXELS], hidden_bias[HIDDEN];
    float output_weight[CLASSES][HIDDEN], output_bias[CLASSES];
} network;

/* Written by prepare.py. */
extern const network initial_weights;
extern const digit training_digits[TRAINING_DIGITS], held_out_digits[HELD_OUT_DIGITS];

unsigned classify(const network *weights, const digit *image);

/* Adds `scale` times the gradient of the image's cross-entropy. */
void add_gradient(const network *weights, const digit *image, float scale, network *gradient);

#endif
