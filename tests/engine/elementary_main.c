/* Evaluates the file `inputs` into the file `outputs`, a block of rows at a time. */
#include "elementary.h"

#include <stdio.h>

int main(void) {
    static float in[3][ROWS], out[RESULTS][ROWS];
    FILE *inputs = fopen("inputs", "rb"), *outputs = fopen("outputs", "wb");
    while (fread(in, sizeof in, 1, inputs)) {
        evaluate(in, out);
        fwrite(out, sizeof out, 1, outputs);
    }
    return fclose(outputs);
}
