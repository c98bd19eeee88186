# Builds the native example against the headers and libraries in the executorch wheel.
PYTHON ?= python3
BUILD ?= build
RUNTIME := ../../runtime
ET := $(shell $(PYTHON) -c "import executorch; print(executorch.__path__[0])")

SOURCES := $(filter-out $(RUNTIME)/src/engine/%,$(shell find $(RUNTIME)/src -name "*.c"))
CORE := $(patsubst $(RUNTIME)/src/%.c,$(BUILD)/%.o,$(SOURCES))
HEADERS := $(shell find $(RUNTIME)/include $(RUNTIME)/src -type f -not -name "*.c")
ET_FLAGS := -DC10_USING_CUSTOM_GENERATED_MACROS -isystem $(ET)/include \
	-isystem $(ET)/include/executorch/runtime/core/portable_type/c10
# Kernels and backends register themselves, so nothing refers to their libraries.
ET_LIBS := -L$(ET)/lib -Wl,-rpath,$(ET)/lib -Wl,--no-as-needed -lexecutorch \
	-lexecutorch_kernels_optimized -lexecutorch_threadpool -lexecutorch_backend_xnnpack

$(BUILD)/train_mnist:
.SECONDARY: $(CORE)

$(BUILD)/%: %.cpp $(CORE)
	$(CXX) -std=c++17 -O2 -Wall -Wextra -Werror $(CXXFLAGS) -I$(RUNTIME)/include $(ET_FLAGS) $^ $(ET_LIBS) -o $@

$(BUILD)/%.o: $(RUNTIME)/src/%.c $(HEADERS)
	@mkdir -p $(@D)
	$(CC) -std=c11 -O2 -fno-math-errno -ffp-contract=off $(CFLAGS) -I$(RUNTIME)/include -c $< -o $@
