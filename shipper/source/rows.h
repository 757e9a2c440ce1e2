// Reading events from the table with a query, a row at a time, such that no row's content can make it fail.
#pragma once

#include "source/source.h"

typedef struct {
    const Table *table;
    char *select_list; // a query's first columns; it names the table's columns alone
    int column_count;
    GArray *columns;
    Value *values;
} RowReader;

RowReader *row_reader_new(const Db *db, const Settings *settings, const Table *table);
void row_reader_free(RowReader *reader);

bool rows_request(Db *db, const char *sql, Params params, GError **error);
// STEP_ROW with a row that the caller clears, STEP_IDLE if none came within `patience`, STEP_END or STEP_FAILED.
Step rows_fetch(Db *db, Micros patience, PGresult **row, GError **error);

// The result borrows from `row` and from the reader.
Row row_reader_read(RowReader *reader, const PGresult *row, Micros committed_at, Text cursor);
