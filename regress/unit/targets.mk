# Unit tests and fuzzers. Included by shipper/Makefile, and run from its directory.
UNIT_SOURCE := ../regress/unit
UNIT_DIR := $(BUILD)/unit
UNIT_TESTS := $(patsubst $(UNIT_SOURCE)/%.c,%,$(wildcard $(UNIT_SOURCE)/test_*.c))
FUZZERS ?= $(patsubst $(UNIT_SOURCE)/fuzz_%.c,%,$(wildcard $(UNIT_SOURCE)/fuzz_*.c))
FUZZ_SECONDS ?= 40

.PHONY: unit fuzz run-fuzzers
.PRECIOUS: $(UNIT_DIR)/%.o

unit: $(UNIT_TESTS:%=$(UNIT_DIR)/%)
	set -e; for test in $^; do $$test; done

# The fuzzers need the shipper compiled with their instrumentation, so they have a build directory of their own.
fuzz:
	$(MAKE) run-fuzzers BUILD=$(BUILD)/fuzz SANITIZE=1 CC='$(CLANG) -fsanitize=fuzzer-no-link'

run-fuzzers: $(UNIT_DIR)/write_seeds $(FUZZERS:%=$(UNIT_DIR)/fuzz_%)
	$< $(BUILD)/corpus
	set -e; for name in $(FUZZERS); do \
	    $(UNIT_DIR)/fuzz_$$name -max_total_time=$(FUZZ_SECONDS) -timeout=20 -verbosity=0 -print_final_stats=1 \
	        -artifact_prefix=$(BUILD)/$$name- $(BUILD)/corpus/$$name; \
	done

$(UNIT_DIR)/%.o: $(UNIT_SOURCE)/%.c | $(GENERATED)
	@mkdir -p $(@D)
	$(CC) $(COMPILE) $(WARNINGS) $(CPPFLAGS) $(CFLAGS) -MD -MP -c -o $@ $<

# From an archive the linker takes only what is still missing, which lets a test stand in for a whole file.
$(UNIT_DIR)/parts.a: $(PART_OBJECTS) $(UNIT_DIR)/samples.o
	rm -f $@
	$(AR) rcs $@ $^

$(UNIT_DIR)/test_ledger_model: override LDFLAGS += -Wl,--wrap=event_destroy,--wrap=log_line
$(UNIT_DIR)/test_ledger_model: $(patsubst $(UNIT_SOURCE)/%.c,$(UNIT_DIR)/%.o,$(wildcard $(UNIT_SOURCE)/model_*.c))

$(UNIT_TESTS:%=$(UNIT_DIR)/%) $(UNIT_DIR)/write_seeds: %: %.o $(UNIT_DIR)/parts.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(LIBRARIES)

$(FUZZERS:%=$(UNIT_DIR)/fuzz_%): %: %.o $(UNIT_DIR)/parts.a
	$(CC) $(CFLAGS) $(LDFLAGS) -fsanitize=fuzzer -o $@ $^ $(LIBRARIES)

-include $(wildcard $(UNIT_DIR)/*.d)
