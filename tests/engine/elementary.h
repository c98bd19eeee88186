enum {
    ROWS = 1024,
    RESULTS = 12
};

/* Each elementary function of the first column, then fused() of all three. */
void evaluate(float in[3][ROWS], float out[RESULTS][ROWS]);
