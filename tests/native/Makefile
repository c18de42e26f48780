# Builds and runs the native tests under one set of sanitizers: make SANITIZERS=thread
SOURCE := ../../memory/_native/src
OUT := ../../build/native/$(subst $(shell echo ,),-,$(SANITIZERS))
FLAGS := -std=c++17 -O1 -g1 -pthread -Wall -Wextra -Werror -DDM_CHECKED -I$(SOURCE) -I../../memory \
	-fsanitize=$(SANITIZERS) -fno-sanitize-recover=all -fno-omit-frame-pointer
HEADERS := $(wildcard $(SOURCE)/*/*.hpp) check.hpp
SOURCES := $(filter-out $(SOURCE)/cpython/%,$(wildcard $(SOURCE)/*/*.cpp))
OBJECTS := $(SOURCES:$(SOURCE)/%.cpp=$(OUT)/src/%.o)
TESTS := $(basename $(wildcard *.cpp))
# Older ThreadSanitizers cannot start where addresses are widely randomised.
FIXED := $(shell setarch --addr-no-randomize true 2>/dev/null && echo setarch --addr-no-randomize)

# The housekeeper and the pools last as long as the process, so they are no leaks.
OPTIONS := TSAN_OPTIONS=halt_on_error=1:die_after_fork=0:report_thread_leaks=0 \
	ASAN_OPTIONS=detect_leaks=0

.PHONY: all
.SECONDARY:
all: $(TESTS:%=run-%)

run-%: $(OUT)/%
	$(OPTIONS) $(FIXED) $<
	@echo "tests/native/$*.cpp passes under $(SANITIZERS)"

$(OUT)/%: %.cpp $(OBJECTS) $(HEADERS)
	$(CXX) $(FLAGS) $< $(OBJECTS) -o $@ \
		$$(sed -n 's/^OUTSIDE_THE_LOCK(\([^)]*\)).*/-Wl,--wrap=\1/p' $<)

$(OUT)/src/%.o: $(SOURCE)/%.cpp $(HEADERS)
	mkdir -p $(@D)
	$(CXX) $(FLAGS) -c $< -o $@
