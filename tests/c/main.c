#include "check.h"

#include <stdio.h>

static unsigned long checks, failures;

void check(bool passed, const char *text, const char *file, int line) {
    ++checks;
    if (!passed && ++failures <= 20) {
        printf("%s:%d: failed: %s\n", file, line, text);
    }
}

int main(void) {
    test_arena();
    test_refusals();
    test_steps();
    test_index();
    test_copy();
    test_checkpoint();
    test_digest();
    printf("%lu checks, %lu failed\n", checks, failures);
    return failures != 0;
}
