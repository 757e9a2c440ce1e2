// Settings, a table and plugin messages for the tests and the fuzzers' seeds.
#pragma once

#include "outbox.pb-c.h"
#include "source/decoder.h"

#define WORDS(...) ((const char *[]){__VA_ARGS__, NULL})
#define SAMPLE_COMMIT_TIME (1800000000 * SECOND)

enum {
    SAMPLE_OID = 16400,
    SAMPLE_COLUMNS = 7,
};

// The stock outbox table, and one row of it.
extern const Table sample_table;
extern const char *const sample_row[SAMPLE_COLUMNS];

// Parses flags that have to be valid. The caller frees the settings.
Settings *settings_from(const char *const *flags);

// Asserts that the error has this code and holds this text, and clears it.
void assert_failure(GError **error, ErrorCode code, const char *text);

// The caller frees each message. A NULL value is SQL NULL.
GBytes *frame_packed(const Outbox__Frame *frame);
// One row. The columns are left out if the layout is empty, and the fault if it is NULL.
GBytes *frame_of(Layout layout, const char *const *values, size_t count, Outbox__Fault *fault, Lsn end_lsn);

GBytes *pgoutput_begin(void);
GBytes *pgoutput_commit(Lsn end_lsn);
GBytes *pgoutput_domain(uint32_t oid, const char *base_type);
GBytes *pgoutput_relation(uint32_t oid, Layout layout);
GBytes *pgoutput_insert(uint32_t oid, const char *const *values, size_t count);

GBytes *server_keepalive(Lsn wal_end, bool wants_reply);
GBytes *server_data(const char *payload);

Text text_of_bytes(GBytes *bytes);
