/* Finds slots by name and by address in logarithmic time, with no memory but two links in each.
 *
 * Both indexes are treaps: search trees that are also heaps on a hash of the slot. Keys and hashes
 * fix the shape, so removing what was inserted restores every link. */
#include "optimizer.h"

static uint32_t priority(const fstep_slot *slot) {
    uint32_t hash = (uint32_t)(uintptr_t)slot * 0x9E3779B1u; /* each step is one-to-one */
    hash ^= hash >> 15;
    return hash * 0x85EBCA77u;
}

/* The link of `node` under which `slot` belongs. */
static fstep_slot **toward(const fstep_slot *slot, fstep_tree tree, fstep_slot *node) {
    const bool above = tree == FSTEP_BY_NAME
                           ? fstep_compare_names(fstep_slot_name(slot), fstep_slot_name(node)) > 0
                           : (uintptr_t)slot->data > (uintptr_t)node->data;
    return &node->children[tree][above];
}

static bool is_indexed(fstep_tree tree, const fstep_slot *slot) {
    return tree == FSTEP_BY_NAME || slot->count;
}

void fstep_index_insert(fstep_optimizer *optimizer, fstep_tree tree, fstep_slot *slot) {
    if (!is_indexed(tree, slot)) {
        return;
    }
    fstep_slot **link = &optimizer->roots[tree];
    while (*link && priority(*link) > priority(slot)) {
        link = toward(slot, tree, *link);
    }
    /* The slot takes this subtree's place and splits it in two. */
    fstep_slot *node = *link, **lower = slot->children[tree], **upper = lower + 1;
    *link = slot;
    for (; node; node = *link) {
        link = toward(slot, tree, node);
        if (link == node->children[tree]) {
            *upper = node;
            upper = link;
        } else {
            *lower = node;
            lower = link;
        }
    }
    *lower = *upper = NULL;
}

void fstep_index_remove(fstep_optimizer *optimizer, fstep_tree tree, fstep_slot *slot) {
    if (!is_indexed(tree, slot)) {
        return;
    }
    fstep_slot **link = &optimizer->roots[tree];
    while (*link != slot) {
        link = toward(slot, tree, *link);
    }
    /* Its two subtrees zip together into its place. */
    fstep_slot *halves[2] = {slot->children[tree][0], slot->children[tree][1]};
    while (halves[0] && halves[1]) {
        const int upper = priority(halves[1]) > priority(halves[0]);
        *link = halves[upper];
        link = &halves[upper]->children[tree][!upper];
        halves[upper] = *link;
    }
    *link = halves[0] ? halves[0] : halves[1];
}

fstep_slot *fstep_find_slot(const fstep_optimizer *optimizer, const char *name) {
    fstep_slot *node = optimizer->roots[FSTEP_BY_NAME];
    for (int order; node && (order = fstep_compare_names(name, fstep_slot_name(node))) != 0;) {
        node = node->children[FSTEP_BY_NAME][order > 0];
    }
    return node;
}

fstep_slot *fstep_find_overlap(const fstep_optimizer *optimizer, fstep_extent extent) {
    fstep_slot *node = optimizer->roots[FSTEP_BY_ADDRESS];
    while (node) {
        const bool above = extent.low >= (uintptr_t)(node->data + node->count);
        if (!above && extent.high > (uintptr_t)node->data) {
            break;
        }
        node = node->children[FSTEP_BY_ADDRESS][above];
    }
    return node;
}
