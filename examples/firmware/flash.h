/* A simulated NOR flash, as a checkpoint medium. A real driver has the same three functions. */
#ifndef FLASH_H
#define FLASH_H

#include "firmstep.h"

extern const fstep_medium flash;

#endif
