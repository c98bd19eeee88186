/* The maps that batch_norm.inc gives loops of their own. The fuzzer also reads this list. */

typedef struct shortcut {
    uint8_t outputs, operands, count;
    uint8_t per_channel; /* a bit for each operand that is the same in every row */
    fstep_operation operations[6];
} shortcut;

/* clang-format off */
#define UNARY(kind, to, a) {FSTEP_FUNCTION_##kind, to, {a, a, a}}
#define BINARY(kind, to, a, b) {FSTEP_FUNCTION_##kind, to, {a, b, a}}
#define FUSED(to, a, b, c) {FSTEP_FUNCTION_FUSED, to, {a, b, c}}

static const shortcut shortcuts[] = {
    /* The sum of x - first, and that of (x - mean)^2. */
    {1, 3, 2, 0x05, {BINARY(SUBTRACT, 3, 1, 2), UNARY(SUM, 0, 3)}},
    {1, 3, 3, 0x05, {BINARY(SUBTRACT, 3, 1, 2), BINARY(MULTIPLY, 3, 3, 3), UNARY(SUM, 0, 3)}},
    /* (x - mean) * scale + bias: by itself, with a ReLU, and with a residual before that. */
    {1, 5, 2, 0x1C, {BINARY(SUBTRACT, 5, 1, 2), FUSED(0, 5, 3, 4)}},
    {1, 5, 3, 0x1C, {BINARY(SUBTRACT, 5, 1, 2), FUSED(5, 5, 3, 4), UNARY(RELU, 0, 5)}},
    {1, 6, 4, 0x1C, {BINARY(SUBTRACT, 6, 1, 2), FUSED(6, 6, 3, 4), BINARY(ADD, 6, 6, 5),
                     UNARY(RELU, 0, 6)}},
    /* The sums of g and of g * (x - mean): by themselves, and after a ReLU's gradient. */
    {2, 5, 4, 0x13, {UNARY(SUM, 0, 2), BINARY(SUBTRACT, 5, 3, 4), BINARY(MULTIPLY, 5, 2, 5),
                     UNARY(SUM, 1, 5)}},
    {3, 7, 5, 0x46, {BINARY(GATE, 0, 3, 4), UNARY(SUM, 1, 0), BINARY(SUBTRACT, 7, 5, 6),
                     BINARY(MULTIPLY, 7, 0, 7), UNARY(SUM, 2, 7)}},
    /* The input's gradient, g * a + (x - mean) * b + c: by itself, and with its sum for a bias. */
    {1, 7, 3, 0x74, {BINARY(SUBTRACT, 7, 3, 4), FUSED(7, 7, 5, 6), FUSED(0, 1, 2, 7)}},
    {2, 8, 4, 0xEA, {BINARY(SUBTRACT, 8, 4, 5), FUSED(8, 8, 6, 7), FUSED(0, 2, 3, 8),
                     UNARY(SUM, 1, 0)}},
};
/* clang-format on */

#define SHORTCUTS (sizeof shortcuts / sizeof *shortcuts)
