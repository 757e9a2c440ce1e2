// Reads the catalog under the historic snapshot that is in force. Results are in the current memory context.
//
// The system caches are no use for this. They are shared by all the transactions that are decoded, so they may hold
// rows from a later point in the WAL.
#ifndef OUTBOX_CATALOG_H
#define OUTBOX_CATALOG_H

#include "catalog/pg_class.h"

#include "options.h"

// InvalidOid if no table has that name.
Oid catalog_find_outbox(const Options *options);

// NULL if there is no such relation.
Form_pg_class catalog_class(Oid relation);

// The OIDs of direct children and parents, sorted, by partitioning or INHERITS. A partition that is being detached
// counts, as it can still take inserts.
List *catalog_children(Oid relation);
List *catalog_parents(Oid relation);

#endif
