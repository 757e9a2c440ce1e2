// The order in which a scan or a poll reads the table.
#pragma once

#include "record/table.h"

typedef enum {
    ORDER_BY_COLUMN,      // a column that is filled as the row is inserted
    ORDER_BY_COMMIT_TIME, // the server's record of commits
    ORDER_UNKNOWN,        // a guess from the columns there are
} OrderKind;

typedef struct {
    OrderKind kind;
    const Column *column; // the one that the order starts with; NULL if none does
    GPtrArray *keys;      // SQL over the table's columns. All ascend, none is NULL, and together they are unique
    bool starts_plain;    // the first key is `column` as it is, so that an index or partition bounds can serve
} Order;

// The column that the remedy for an unknown order adds.
#define ORDER_COLUMN "outbox_order"

Order order_of(const Table *table);
void order_clear(Order *order);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Order, order_clear)

// An ORDER BY list, which starts with the plain column even if that can be NULL. The caller frees it.
char *order_by_sql(const Order *order);

// The column that rises with new rows, if only roughly; NULL if there is none.
const Column *order_rough_column(const Table *table);
// Whether the column defaults to a time at which its transaction or statement began.
bool order_is_start_time(const Table *table, const Column *column);
