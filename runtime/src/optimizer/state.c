/* What is kept for a parameter: its name, its shape and its moments. */
#include "optimizer.h"

const char *fstep_slot_name(const fstep_slot *slot) {
    return (const char *)fstep_slot_order(slot) + slot->rank;
}

fstep_tensor fstep_slot_tensor(const fstep_slot *slot, ptrdiff_t strides[FSTEP_MAX_RANK]) {
    size_t stride = sizeof(float);
    for (size_t at = slot->rank; at--;) {
        const size_t axis = fstep_slot_order(slot)[at];
        strides[axis] = (ptrdiff_t)stride;
        stride *= slot->sizes[axis];
    }
    return (fstep_tensor){fstep_slot_name(slot), slot->data, FSTEP_FLOAT32, slot->rank,
                          slot->sizes,           strides};
}

size_t fstep_moment_count(const fstep_algorithm *algorithm, const fstep_hyper *hyper) {
    return algorithm->moment_count(hyper);
}

size_t fstep_encoded_bytes(const fstep_codec *codec, size_t count) {
    const size_t blocks = count / FSTEP_BLOCK + (count % FSTEP_BLOCK != 0);
    return fstep_add(fstep_mul(count, codec->bytes_per_weight), blocks * codec->bytes_per_block);
}

size_t fstep_state_bytes(const fstep_config *config, const fstep_hyper *hyper, size_t count) {
    return fstep_moments_bytes(config, config->algorithm->moment_count(hyper), count);
}

size_t fstep_slot_moments(const fstep_optimizer *optimizer, const fstep_slot *slot,
                          void *moments[FSTEP_MAX_MOMENTS]) {
    if (!slot->state) {
        return 0;
    }
    const size_t kept =
        fstep_moments_kept(optimizer->config.algorithm->moment_count(&slot->group->hyper));
    const size_t bytes = fstep_encoded_bytes(optimizer->config.state, slot->count);
    for (size_t moment = 0; moment < kept; ++moment) {
        moments[moment] = slot->state + moment * bytes;
    }
    return kept;
}
