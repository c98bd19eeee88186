/* What this build of the engine can run, as the fields of an fstep_needs. Here that is everything.
 * A model's C folder has its own copy of this file, with only what that model uses. */
#define FSTEP_LINKED_KERNELS 0xFFFFFFFFu
#define FSTEP_LINKED_FUNCTIONS 0xFFFFFFFFu
#define FSTEP_LINKED_DTYPES 0xFFFFFFFFu
#define FSTEP_LINKED_REGIONS 0xFFFFFFFFu
#define FSTEP_LINKED_SLOTS FSTEP_MAX_SLOTS
