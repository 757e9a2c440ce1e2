# Builds $(BUILD)/pgNN/outbox_decoder.so for the server that PG_CONFIG names, by running pgxs.mk in that directory.
PG_CONFIG ?= pg_config
ROOT := $(abspath ..)
BUILD ?= $(ROOT)/build
TOOLS_DIR ?= /var/tmp/outbox-tools-$(shell id -u)

PG_CONFIG_PATH := $(abspath $(shell command -v $(PG_CONFIG)))
ifeq ($(PG_CONFIG_PATH),)
$(error $(PG_CONFIG) not found: install PostgreSQL's server development package, or set PG_CONFIG)
endif
PG_MAJOR := $(shell $(PG_CONFIG_PATH) --version | sed -E 's/^[^0-9]*([0-9]+).*/\1/')
BUILD_PATH := $(if $(filter /%,$(BUILD)),,$(ROOT)/)$(BUILD)
OUT := $(BUILD_PATH)/pg$(PG_MAJOR)

.PHONY: all install uninstall installcheck tidy regress regress-valgrind clean

all install uninstall installcheck tidy:
	@mkdir -p $(OUT)
	$(MAKE) -C $(OUT) -f $(CURDIR)/pgxs.mk PG_CONFIG=$(PG_CONFIG_PATH) $@

# The pg_regress suite on a throwaway cluster, with the library as built. For a part: make regress TOPICS='ddl toast'
regress regress-valgrind: all
	$(ROOT)/regress/harness/install.sh postgresql python $(if $(findstring valgrind,$@),valgrind)
	PYTHONPATH=$(ROOT)/regress BUILD=$(BUILD_PATH) PG_CONFIG=$(PG_CONFIG_PATH) $(TOOLS_DIR)/venv/bin/python \
		-m plugin.run_regress $(if $(findstring valgrind,$@),--valgrind) $(TOPICS)

clean:
	rm -rf $(OUT)
