# Builds the example for a Cortex-M4F and for this computer. `make firmware`, at the top of the
# project, sets up Python and calls this.
BUILD ?= ../../build/firmware
PYTHON ?= python3
RUNTIME ?= ../../runtime

# firmstep needs none of these flags for its bits. network.c needs -ffp-contract=off.
CFLAGS := -std=c11 -Os -Wall -Wextra -Werror -ffp-contract=off -fno-math-errno \
	-ffunction-sections -fdata-sections -I. -Iboard -I$(BUILD) -I$(RUNTIME)/include
CORTEX_M4F := -mthumb -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard
ON_BOARD := -nostartfiles --specs=nano.specs -Tboard/cortex_m.ld -Wl,--gc-sections,--print-memory-usage

SOURCES := main.c network.c flash.c $(BUILD)/data.c $(shell find $(RUNTIME)/src -name '*.c')
INPUTS := $(SOURCES) $(BUILD)/firmstep_plan.h Makefile \
	$(shell find . $(RUNTIME) -name '*.h' -o -name '*.inc' -o -name '*.ld')

.PHONY: run
.DELETE_ON_ERROR:

run: $(BUILD)/digits.elf $(BUILD)/digits_host
	$(PYTHON) power_cut.py $(BUILD)

$(BUILD)/digits.elf: board/cortex_m.c $(INPUTS)
	@arm-none-eabi-gcc $(CFLAGS) $(CORTEX_M4F) $(ON_BOARD) $< $(SOURCES) -o $@

$(BUILD)/digits_host: board/host.c $(INPUTS)
	@$(CC) $(CFLAGS) -O2 $< $(SOURCES) -lm -o $@

$(BUILD)/data.c: prepare.py
	mkdir -p $(BUILD)
	$(PYTHON) prepare.py $(BUILD)

$(BUILD)/firmstep_plan.h: $(BUILD)/data.c
	$(PYTHON) -m firmstep plan $(BUILD)/model.safetensors --budget 24KiB --c-header > $@
