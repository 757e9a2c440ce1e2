# Run by Makefile from the build directory.
HERE := $(abspath $(dir $(firstword $(MAKEFILE_LIST))))
PROTO := $(HERE)/../proto
TESTS := $(HERE)/../regress
SOURCES := $(wildcard $(HERE)/*.c)

vpath %.c $(HERE)

MODULE_big = outbox_decoder
OBJS = $(notdir $(SOURCES:.c=.o)) outbox.pb-c.o
SHLIB_LINK = -lprotobuf-c
PG_CPPFLAGS = -isystem $(includedir_server) -idirafter fallback
REGRESS = $(sort $(basename $(notdir $(wildcard $(TESTS)/expected/*.out))))
REGRESS_OPTS = --inputdir=$(TESTS) --encoding=UTF8 --no-locale

# PGXS would use the compiler and flags that built the server, which need not exist on this machine.
OUR_CC := $(CC)
OUR_CFLAGS := $(or $(CFLAGS),-O2 -g -fstack-protector-strong)
override with_llvm = no
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
override CC = $(OUR_CC)
override CFLAGS = $(OUR_CFLAGS) -fPIC -fvisibility=hidden -fno-strict-aliasing -fwrapv -fexcess-precision=standard \
	-Wall -Wextra -Wno-unused-parameter -Wshadow -Wmissing-prototypes -Wvla -Werror

$(OBJS): $(wildcard $(HERE)/*.h) $(HERE)/pgxs.mk $(includedir_server)/pg_config.h outbox.pb-c.h fallback/xlocale.h

outbox.pb-c.c outbox.pb-c.h &: $(PROTO)/outbox.proto
	protoc-c --proto_path=$(PROTO) --c_out=. outbox.proto

# The headers of a server built against glibc before 2.26 ask for this file.
fallback/xlocale.h:
	mkdir -p $(@D)
	echo '#include <locale.h>' >$@

.PHONY: tidy
# One file a process, for the reason in shipper/Makefile.
tidy: outbox.pb-c.h fallback/xlocale.h
	set -e; for source in $(SOURCES); do clang-tidy --quiet $$source -- -isystem . $(CPPFLAGS); done
