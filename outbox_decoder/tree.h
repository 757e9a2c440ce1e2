// The outbox, its descendants and their TOAST tables, in the catalog as committed at the record being decoded.
#ifndef OUTBOX_TREE_H
#define OUTBOX_TREE_H

#include "replication/logical.h"

#include "options.h"

typedef struct Tree Tree;

// Lives in the current memory context, and borrows its arguments. Update it before each use.
Tree *tree_create(LogicalDecodingContext *ctx, const Options *options);

// Catches up with the commits decoded so far, and returns whether the tree may have changed. Needs a consistent
// snapshot builder, and must not be called while a transaction is replayed.
bool tree_update(Tree *tree);

bool tree_is_empty(const Tree *tree);
bool tree_has_relation(const Tree *tree, Oid relation);

// Another tablespace may use the same file number, so this errs toward true.
bool tree_has_file(const Tree *tree, Oid file_number);

#endif
