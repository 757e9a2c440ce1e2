# The benchmark's own programs. Run through `make bench`.
OUT := $(BUILD)/bench
CFLAGS := -O2 -Wall -Wextra -Werror

.PHONY: all
all: $(OUT)/far $(OUT)/drain $(OUT)/witness $(OUT)/null_decoder.so

$(OUT)/far: far.c | $(OUT)
	$(CC) $(CFLAGS) -pthread -o $@ $<

$(OUT)/drain: LIBRARY := libpq
$(OUT)/witness: LIBRARY := rdkafka
$(OUT)/drain $(OUT)/witness: $(OUT)/%: %.c | $(OUT)
	$(CC) $(CFLAGS) -o $@ $< $(shell pkg-config --cflags --libs $(LIBRARY))

# Always rebuilt, as PG_CONFIG may name another server than last time.
.PHONY: $(OUT)/null_decoder.so
$(OUT)/null_decoder.so: null_decoder.c | $(OUT)
	$(CC) $(CFLAGS) -Wno-unused-parameter -D_GNU_SOURCE -fPIC -shared -o $@ $< \
		-isystem $(shell $(PG_CONFIG) --includedir-server)

$(OUT):
	mkdir -p $@
