# Run from the top level, which sets VERSION, BUILD and PREFIX.
VERSION ?= $(shell sed -n 's/^VERSION := //p' ../Makefile)
BUILD ?= $(abspath ../build)
PREFIX ?= /usr/local
CFLAGS ?= -O2 -g -D_FORTIFY_SOURCE=2 -fstack-protector-strong
CLANG ?= clang

PACKAGES := libpq rdkafka libprotobuf-c libevent_core libevent_extra glib-2.0 jansson inih
OBJECT_DIR := $(BUILD)/shipper
# Libraries count as system headers, so that warnings are about our code alone.
COMPILE := -std=gnu11 -D_GNU_SOURCE -DVERSION='"$(VERSION)"' -I. -isystem $(OBJECT_DIR) \
    $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(PACKAGES)))
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wno-missing-field-initializers -Werror
LIBRARIES := $(shell pkg-config --libs $(PACKAGES)) -pthread
ifdef SANITIZE
override CFLAGS := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
endif

SOURCES := $(wildcard */*.c)
MIGRATIONS := $(sort $(wildcard ../sql/[0-9]*.sql))
GENERATED := $(OBJECT_DIR)/outbox.pb-c.c $(OBJECT_DIR)/migrations.inc
OBJECTS := $(SOURCES:%.c=$(OBJECT_DIR)/%.o) $(OBJECT_DIR)/outbox.pb-c.o
PART_OBJECTS := $(filter-out $(patsubst %.c,$(OBJECT_DIR)/%.o,$(wildcard cmd/*.c)),$(OBJECTS))

.PHONY: all install tidy
all: $(BUILD)/outbox-shipper

$(BUILD)/outbox-shipper: $(OBJECTS)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBRARIES)

$(OBJECT_DIR)/%.o: %.c | $(GENERATED)
	@mkdir -p $(@D)
	$(CC) $(COMPILE) $(WARNINGS) $(CPPFLAGS) $(CFLAGS) -MD -MP -c -o $@ $<

$(OBJECT_DIR)/outbox.pb-c.o: $(OBJECT_DIR)/outbox.pb-c.c
	$(CC) $(COMPILE) $(CPPFLAGS) $(CFLAGS) -c -o $@ $<

$(OBJECT_DIR)/outbox.pb-c.c: ../proto/outbox.proto
	@mkdir -p $(@D)
	protoc-c --proto_path=../proto --c_out=$(@D) $<

# Each file becomes {"name", "text"}.
$(OBJECT_DIR)/migrations.inc: $(MIGRATIONS)
	@mkdir -p $(@D)
	for file in $^; do echo "{\"$${file##*/}\","; sed 's/[\\"]/\\&/g; s/.*/"&\\n"/' $$file; echo '},'; done > $@

install: $(BUILD)/outbox-shipper
	install -D $< $(DESTDIR)$(PREFIX)/bin/outbox-shipper
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/outbox-shipper/sql ../sql/*.sql

# One file a process: given several, the analyzer now and then takes an unrelated call for va_start.
tidy: $(GENERATED)
	echo $(SOURCES) $(wildcard ../regress/unit/*.c) | xargs -n 1 -P 2 sh -c 'clang-tidy --quiet "$$@" -- $(subst ','"'"',$(COMPILE))' tidy

-include ../regress/unit/targets.mk $(OBJECTS:.o=.d)
