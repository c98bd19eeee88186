/* Prints, for each argument, whether its exp underflowed on the way. That is what slows a CPU. */
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>

#include LANES_HEADER

#include "../../runtime/src/engine/kernels/elementary.inc"

TARGET int main(int count, char **arguments) {
    for (int i = 1; i < count; ++i) {
        feclearexcept(FE_UNDERFLOW);
        volatile floats result = exp_of(spread(strtof(arguments[i], NULL)));
        (void)result;
        puts(fetestexcept(FE_UNDERFLOW) ? "underflow" : "clean");
    }
    return 0;
}
