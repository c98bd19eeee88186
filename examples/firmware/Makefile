# Builds the example for a Cortex-M4F, and runs it under QEMU. `make firmware`, at the top of the
# project, sets up Python and calls this.
BUILD ?= ../../build/firmware
PYTHON ?= python3
MODEL := $(BUILD)/model

CFLAGS := -std=c11 -Os -Wall -Wextra -Werror -fno-math-errno -ffunction-sections -fdata-sections \
	-I. -Iboard -I$(MODEL)/include
CORTEX_M4F := -mthumb -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard
ON_BOARD := -nostartfiles --specs=nano.specs -Wl,--defsym=ram_size=96K \
	-Tboard/cortex_m.ld -Wl,--gc-sections,--print-memory-usage

SOURCES = main.c flash.c $(BUILD)/digits.c $$(find $(MODEL)/src -name '*.c')
INPUTS := main.c flash.c $(BUILD)/digits.c Makefile $(wildcard *.h board/*.h board/*.ld)

.PHONY: run
.DELETE_ON_ERROR:

run: $(BUILD)/digits.elf
	$(PYTHON) power_cut.py $(BUILD)

$(BUILD)/digits.elf: board/cortex_m.c $(INPUTS)
	@arm-none-eabi-gcc $(CFLAGS) $(CORTEX_M4F) $(ON_BOARD) $< $(SOURCES) -o $@

$(BUILD)/digits.c: prepare.py $(shell find ../../runtime ../../python -name '*.[ch]' -o -name '*.inc' -o -name '*.py')
	mkdir -p $(BUILD)
	$(PYTHON) prepare.py $(BUILD)
