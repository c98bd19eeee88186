/* Checks the frozen tensors and properties that a caller lists. */
#include "format.h"

/* Both kinds of entry start with their name. */
static const char *name_at(const void *list, size_t stride, size_t index) {
    return *(const char *const *)((const char *)list + index * stride);
}

/* Linear as long as the names ascend. */
static fstep_status check_names(const void *list, size_t stride, size_t count, fstep_error *error) {
    const char *highest = "";
    for (size_t i = 0; i < count; ++i) {
        const char *name = list ? name_at(list, stride, i) : NULL;
        if (!name || !name[0] || fstep_name_length(name) > FSTEP_MAX_NAME) {
            return fstep_fail(error, FSTEP_BAD_NAME, name);
        }
        if (fstep_compare_names(name, highest) > 0) {
            highest = name;
            continue;
        }
        for (size_t earlier = 0; earlier < i; ++earlier) {
            if (fstep_compare_names(name, name_at(list, stride, earlier)) == 0) {
                return fstep_fail(error, FSTEP_DUPLICATE_NAME, name);
            }
        }
    }
    return FSTEP_OK;
}

fstep_status fstep_check_contents(const fstep_optimizer *optimizer, const fstep_contents **contents,
                                  fstep_error *error) {
    static const fstep_contents nothing = {0};
    const fstep_contents *given = *contents = *contents ? *contents : &nothing;
    FSTEP_TRY(check_names(given->frozen, sizeof(fstep_tensor), given->frozen_count, error));
    FSTEP_TRY(check_names(given->properties, sizeof(fstep_property), given->property_count, error));
    for (size_t i = 0; i < given->frozen_count; ++i) {
        const fstep_tensor *tensor = &given->frozen[i];
        if (fstep_find_slot(optimizer, tensor->name)) {
            return fstep_fail(error, FSTEP_DUPLICATE_NAME, tensor->name);
        }
        if ((unsigned)tensor->dtype >= FSTEP_OTHER_DTYPE) {
            return fstep_fail(error, FSTEP_NOT_STORABLE, tensor->name);
        }
    }
    return FSTEP_OK;
}
