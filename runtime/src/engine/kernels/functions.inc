/* The elementwise functions of a map, each as a loop over one tile. */

/* The values of a slot. A scalar is one vector, read again and again. */
typedef struct stream {
    float *values;
    size_t step; /* LANES or 0 */
} stream;

typedef void tile_function(float *to, const stream *slots, const uint8_t *arguments, size_t count);

/* NaN wins, from either side. */
FSTEP_INLINE floats maximum_of(floats a, floats b) {
    return choose(at_most(b, a), a, choose(equal(a, a), b, a));
}

FSTEP_INLINE floats truth_of(truths x) { return choose(x, spread(1), spread(0)); }

/* `formula` is in terms of a, b and c. The compiler drops the loads of those that it ignores. */
#define TILE_FUNCTION(name, formula)                                                               \
    FSTEP_INLINE floats name##_formula(floats a, floats b, floats c) {                             \
        (void)b, (void)c;                                                                          \
        return formula;                                                                            \
    }                                                                                              \
    TARGET static void name##_tile(float *to, const stream *slots, const uint8_t *arguments,       \
                                   size_t count) {                                                 \
        stream a = slots[arguments[0]], b = slots[arguments[1]], c = slots[arguments[2]];          \
        for (; count >= LANES; count -= LANES, to += LANES) {                                      \
            store(to, name##_formula(load(a.values), load(b.values), load(c.values)));             \
            a.values += a.step, b.values += b.step, c.values += c.step;                            \
        }                                                                                          \
        if (LANES > 1 && count) {                                                                  \
            const floats x = load_some(a.values, count), y = load_some(b.values, count);           \
            store_some(to, name##_formula(x, y, load_some(c.values, count)), count);               \
        }                                                                                          \
    }

TILE_FUNCTION(copy, a)
TILE_FUNCTION(relu, choose(less(a, spread(0)), spread(0), a))
TILE_FUNCTION(absolute, magnitude_of(a))
TILE_FUNCTION(floor, floor_of(a))
TILE_FUNCTION(round, round_of(a))
TILE_FUNCTION(sqrt, square_root(a))
TILE_FUNCTION(exp, exp_of(a))
TILE_FUNCTION(expm1, expm1_of(a))
TILE_FUNCTION(log, log_of(a))
TILE_FUNCTION(log1p, log1p_of(a))
TILE_FUNCTION(tanh, tanh_of(a))
TILE_FUNCTION(sigmoid, sigmoid_of(a))
TILE_FUNCTION(erf, erf_of(a))
TILE_FUNCTION(sin, sin_of(a))
TILE_FUNCTION(cos, cos_of(a))
TILE_FUNCTION(add, a + b)
TILE_FUNCTION(subtract, a - b)
TILE_FUNCTION(multiply, (a * b))
TILE_FUNCTION(divide, a / b)
TILE_FUNCTION(maximum, maximum_of(a, b))
TILE_FUNCTION(less, truth_of(less(a, b)))
TILE_FUNCTION(at_most, truth_of(at_most(a, b)))
TILE_FUNCTION(equal, truth_of(equal(a, b)))
TILE_FUNCTION(gate, choose(at_most(a, spread(0)), spread(0), b))
TILE_FUNCTION(fused, fused(a, b, c))
TILE_FUNCTION(where, choose(equal(a, spread(0)), c, b))

#define FUNCTION(kind, name)                                                                       \
    [FSTEP_FUNCTION_##kind] = FSTEP_LINKS(FUNCTIONS, FSTEP_FUNCTION_##kind) ? name : NULL

static tile_function *const tile_functions[FSTEP_FUNCTIONS] = {
    FUNCTION(COPY, copy_tile),         FUNCTION(RELU, relu_tile),
    FUNCTION(ABSOLUTE, absolute_tile), FUNCTION(FLOOR, floor_tile),
    FUNCTION(ROUND, round_tile),       FUNCTION(SQRT, sqrt_tile),
    FUNCTION(EXP, exp_tile),           FUNCTION(EXPM1, expm1_tile),
    FUNCTION(LOG, log_tile),           FUNCTION(LOG1P, log1p_tile),
    FUNCTION(TANH, tanh_tile),         FUNCTION(SIGMOID, sigmoid_tile),
    FUNCTION(ERF, erf_tile),           FUNCTION(SIN, sin_tile),
    FUNCTION(COS, cos_tile),           FUNCTION(ADD, add_tile),
    FUNCTION(SUBTRACT, subtract_tile), FUNCTION(MULTIPLY, multiply_tile),
    FUNCTION(DIVIDE, divide_tile),     FUNCTION(MAXIMUM, maximum_tile),
    FUNCTION(LESS, less_tile),         FUNCTION(AT_MOST, at_most_tile),
    FUNCTION(EQUAL, equal_tile),       FUNCTION(GATE, gate_tile),
    FUNCTION(FUSED, fused_tile),       FUNCTION(WHERE, where_tile),
};
