/* Saves an engine to a store, and loads it from there. */
#include "engine.h"

#include "../optimizer/optimizer.h"

/* Python saves frozen tensors in the order of their names, and the bytes are to be the same. */
static void sort_by_name(fstep_tensor *tensors, size_t count) {
    for (size_t next = 1; next < count; ++next) {
        const fstep_tensor tensor = tensors[next];
        size_t at = next;
        for (; at && fstep_compare_names(tensors[at - 1].name, tensor.name) > 0; --at) {
            tensors[at] = tensors[at - 1];
        }
        tensors[at] = tensor;
    }
}

/* The engine's tensors from `first` on are not the optimizer's, so a checkpoint has them as frozen
 * tensors. */
static fstep_contents contents_from(fstep_engine *engine, size_t first,
                                    const fstep_property *properties, size_t count) {
    sort_by_name(engine->tensors + first, engine->tensor_count - first);
    return (fstep_contents){.frozen = engine->tensors + first,
                            .frozen_count = engine->tensor_count - first,
                            .properties = properties,
                            .property_count = count,
                            .keep_settings = true};
}

fstep_status fstep_save_engine(fstep_engine *engine, const fstep_optimizer *optimizer,
                               const fstep_property *properties, size_t count,
                               const fstep_medium *store, fstep_error *error) {
    if (!engine) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "engine");
    }
    if (engine->half_loaded) {
        return fstep_fail(error, FSTEP_HALF_LOADED, NULL);
    }
    if (engine->sum.batches) { /* the statistics would be ahead of the weights */
        return fstep_fail(error, FSTEP_BATCHES_PENDING, "the engine");
    }
    const fstep_contents contents = contents_from(engine, engine->weight_count, properties, count);
    return fstep_store_save(optimizer, &contents, store, error);
}

static fstep_status load(fstep_engine *engine, fstep_optimizer *optimizer,
                         const fstep_contents *contents, const fstep_medium *store,
                         fstep_error *error) {
    const fstep_status status = fstep_store_load(optimizer, contents, store, error);
    if (status == FSTEP_OK || optimizer->torn_weights) { /* or else nothing has changed */
        engine->half_loaded = status != FSTEP_OK;
        engine->sum.batches = 0;
    }
    return status;
}

/* Loads through an empty optimizer, to which the weights are frozen tensors like the buffers. */
static FSTEP_NOINLINE fstep_status load_weights(fstep_engine *engine,
                                                const fstep_property *properties, size_t count,
                                                const fstep_medium *store, fstep_error *error) {
    fstep_describe_tensors(engine, false);
    fstep_contents contents = contents_from(engine, 0, properties, count);
    contents.weights_only = true;
    const fstep_status status = load(engine, &(fstep_optimizer){0}, &contents, store, error);
    fstep_describe_tensors(engine, !engine->predicts_only);
    return status;
}

fstep_status fstep_load_engine(fstep_engine *engine, fstep_optimizer *optimizer,
                               const fstep_property *properties, size_t count,
                               const fstep_medium *store, fstep_error *error) {
    if (!engine) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "engine");
    }
    if (!optimizer) {
        return load_weights(engine, properties, count, store, error);
    }
    const fstep_contents contents = contents_from(engine, engine->weight_count, properties, count);
    return load(engine, optimizer, &contents, store, error);
}
