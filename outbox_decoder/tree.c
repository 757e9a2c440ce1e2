// Reading the tree costs time for each of its members, and there may be thousands. Most invalidations are about other
// tables, or change nothing that matters here, as with ANALYZE. So an invalidation only makes suspects: the member
// that it names, and the outbox's name. The tree is read anew only if a suspect turns out to differ from the catalog.
// That misses nothing, because a table joins or leaves only by a change to a member or to what the name stands for.
#include "postgres.h"

#include "access/xact.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "catalog.h"
#include "catalog_watch.h"
#include "compat.h"
#include "tree.h"

// All zero for a relation that does not exist.
typedef struct Definition {
    Oid file_number;
    Oid toast_table;
    List *children;
    List *parents; // NO INHERIT invalidates the child alone
} Definition;

typedef struct Member {
    Oid relation;
    Definition definition;
    bool is_suspect;
    struct Member *next_suspect;
} Member;

struct Tree {
    LogicalDecodingContext *ctx;
    const Options *options;
    Oid root;              // InvalidOid while there is no outbox
    MemoryContext context; // holds the two tables
    HTAB *members;
    HTAB *file_numbers;

    bool all_are_suspect;
    bool name_is_suspect; // true whenever anything is
    Member *suspects;
    bool is_updating;
};

static void on_relation_change(void *cache, Oid relation)
{
    Tree *tree = cache;

    // What arrives during an update is from commits that decoding has yet to reach. It will come again with them.
    if (tree->is_updating || tree->all_are_suspect)
        return;
    if (!OidIsValid(relation)) {
        tree->all_are_suspect = tree->name_is_suspect = true;
        return;
    }

    Member *member = hash_search(tree->members, &relation, HASH_FIND, NULL);
    if (member != NULL || tree_is_empty(tree))
        tree->name_is_suspect = true;
    if (member != NULL && !member->is_suspect) {
        member->is_suspect = true;
        member->next_suspect = tree->suspects;
        tree->suspects = member;
    }
}

static void on_schema_change(void *cache)
{
    ((Tree *)cache)->name_is_suspect = true;
}

static Definition read_definition(Oid relation)
{
    Form_pg_class class = catalog_class(relation);

    if (class == NULL)
        return (Definition){0};
    return (Definition){class->relfilenode, class->reltoastrelid, catalog_children(relation),
                        catalog_parents(relation)};
}

static bool same_definition(Definition a, Definition b)
{
    return a.file_number == b.file_number && a.toast_table == b.toast_table && equal(a.children, b.children) &&
           equal(a.parents, b.parents);
}

static bool suspects_are_unchanged(Tree *tree)
{
    if (tree->all_are_suspect || catalog_find_outbox(tree->options) != tree->root)
        return false;
    for (Member *member = tree->suspects; member != NULL; member = member->next_suspect) {
        if (!same_definition(member->definition, read_definition(member->relation)))
            return false;
        member->is_suspect = false;
    }
    return true;
}

static HTAB *create_table(const char *name, size_t entry_size)
{
    HASHCTL control = {.keysize = sizeof(Oid), .entrysize = entry_size, .hcxt = CurrentMemoryContext};

    return hash_create(name, 64, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

static void read_members(Tree *tree)
{
    MemoryContextReset(tree->context);
    MemoryContextSwitchTo(tree->context);
    tree->members = create_table("outbox_decoder members", sizeof(Member));
    tree->file_numbers = create_table("outbox_decoder files", sizeof(Oid));
    tree->root = catalog_find_outbox(tree->options);

    List *queue = tree_is_empty(tree) ? NIL : list_make1_oid(tree->root);
    for (int i = 0; i < list_length(queue); i++) {
        Oid relation = list_nth_oid(queue, i);
        bool seen; // through another of its parents
        Member *member = hash_search(tree->members, &relation, HASH_ENTER, &seen);

        if (seen)
            continue;
        *member = (Member){.relation = relation, .definition = read_definition(relation)};
        hash_search(tree->file_numbers, &member->definition.file_number, HASH_ENTER, NULL);
        if (OidIsValid(member->definition.toast_table))
            queue = lappend_oid(queue, member->definition.toast_table);
        queue = list_concat(queue, member->definition.children);
    }
}

// Reads the catalog the way the server does to replay a commit: in a transaction that is then aborted.
static bool examine_suspects(Tree *tree)
{
    MemoryContext caller = CurrentMemoryContext;
    ResourceOwner owner = CurrentResourceOwner;
    bool called_from_sql = IsTransactionOrTransactionBlock();
    volatile bool changed = false;

    Assert(!HistoricSnapshotActive());
    SetupHistoricSnapshot(COMMITTED_CATALOG_SNAPSHOT(tree->ctx->snapshot_builder), NULL);
    PG_TRY();
    {
        if (called_from_sql)
            BeginInternalSubTransaction("outbox_decoder");
        else
            StartTransactionCommand();
        changed = !suspects_are_unchanged(tree);
        if (changed)
            read_members(tree);
    }
    PG_FINALLY();
    {
        TeardownHistoricSnapshot(false);
        AbortCurrentTransaction();
        if (called_from_sql)
            RollbackAndReleaseCurrentSubTransaction();
        MemoryContextSwitchTo(caller);
        CurrentResourceOwner = owner;
    }
    PG_END_TRY();
    return changed;
}

Tree *tree_create(LogicalDecodingContext *ctx, const Options *options)
{
    Tree *tree = palloc(sizeof *tree);

    *tree = (Tree){.ctx = ctx, .options = options, .all_are_suspect = true, .name_is_suspect = true};
    tree->context = AllocSetContextCreate(CurrentMemoryContext, "outbox_decoder tree", ALLOCSET_DEFAULT_SIZES);
    catalog_watch((CatalogWatcher){on_relation_change, on_schema_change, tree});
    return tree;
}

bool tree_update(Tree *tree)
{
    if (likely(!tree->name_is_suspect))
        return false;

    tree->is_updating = true;
    bool changed = examine_suspects(tree);
    tree->suspects = NULL;
    tree->all_are_suspect = tree->name_is_suspect = tree->is_updating = false;
    return changed;
}

bool tree_is_empty(const Tree *tree)
{
    return !OidIsValid(tree->root);
}

bool tree_has_relation(const Tree *tree, Oid relation)
{
    Assert(!tree->name_is_suspect);
    return hash_search(tree->members, &relation, HASH_FIND, NULL) != NULL;
}

bool tree_has_file(const Tree *tree, Oid file_number)
{
    Assert(!tree->name_is_suspect);
    return hash_search(tree->file_numbers, &file_number, HASH_FIND, NULL) != NULL;
}
