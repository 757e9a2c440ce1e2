VERSION := 0.1.0
PG_CONFIG ?= pg_config
PREFIX ?= /usr/local
BUILD ?= $(CURDIR)/build
export VERSION PG_CONFIG PREFIX BUILD

.PHONY: all decoder shipper install install-decoder install-shipper clean
all: decoder shipper

decoder:
	$(MAKE) -C outbox_decoder

shipper:
	$(MAKE) -C shipper

install: install-decoder install-shipper

install-decoder:
	$(MAKE) -C outbox_decoder install

install-shipper:
	$(MAKE) -C shipper install

clean:
	rm -rf $(BUILD)

# Tests, lint, demo and benchmark; then the image and the packages.
-include regress/targets.mk shipper/deploy/targets.mk
