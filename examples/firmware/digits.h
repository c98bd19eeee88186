/* Tilted digits, which stand for what a device collects in the field. prepare.py writes them. */
#ifndef DIGITS_H
#define DIGITS_H

#include "firmstep_model.h"

enum {
    ADAPTATION_DIGITS = 400,
    HELD_OUT_DIGITS = 400
};

typedef firmstep_model_input_0 digit_image;
typedef firmstep_model_input_1 digit_label;

extern const digit_image adaptation_images[ADAPTATION_DIGITS], held_out_images[HELD_OUT_DIGITS];
extern const digit_label adaptation_labels[ADAPTATION_DIGITS], held_out_labels[HELD_OUT_DIGITS];

#endif
