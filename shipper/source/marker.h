// Marks a polled table's settled rows as published, on a connection of its own.
#pragma once

#include "record/table.h"
#include "source/underway.h"

typedef struct Marker Marker;

// SQL for a row's origin, which means the same under any search_path. The caller frees it.
char *origin_sql(const Table *table);

// It marks for as long as the slot has this epoch. It borrows the table and the rows.
Marker *marker_open(const Db *beside, const Settings *settings, const Table *table, int64_t epoch, Underway *underway,
                    GError **error);
void marker_close(Marker *marker);

// Takes the server's answer and sends the next rows, without waiting. Sets when to call it again.
bool marker_attend(Marker *marker, Micros now, Micros *attend_at, GError **error);
// Tries each settled row once more, and waits for that.
bool marker_finish(Marker *marker, GError **error);

// Why rows cannot be marked; NULL unless that has happened again and again.
const char *marker_problem(const Marker *marker);
