#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_namespace.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"

#include "catalog.h"

// Copies of the rows that match.
static List *scan_catalog(Oid catalog, Oid index, int key_count, ScanKey keys)
{
    Relation relation = table_open(catalog, AccessShareLock);
    SysScanDesc scan = systable_beginscan(relation, index, true, NULL, key_count, keys);
    List *rows = NIL;

    for (HeapTuple row = systable_getnext(scan); row != NULL; row = systable_getnext(scan))
        rows = lappend(rows, GETSTRUCT(heap_copytuple(row)));
    systable_endscan(scan);
    table_close(relation, AccessShareLock);
    return rows;
}

static List *scan_by_oid(Oid catalog, Oid index, AttrNumber column, Oid value)
{
    ScanKeyData key;

    ScanKeyInit(&key, column, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(value));
    return scan_catalog(catalog, index, 1, &key);
}

Oid catalog_find_outbox(const Options *options)
{
    ScanKeyData keys[2];

    ScanKeyInit(&keys[0], Anum_pg_namespace_nspname, BTEqualStrategyNumber, F_NAMEEQ, CStringGetDatum(options->schema));
    List *schemas = scan_catalog(NamespaceRelationId, NamespaceNameIndexId, 1, keys);
    if (schemas == NIL)
        return InvalidOid;

    Oid schema = ((Form_pg_namespace)linitial(schemas))->oid;
    ScanKeyInit(&keys[0], Anum_pg_class_relname, BTEqualStrategyNumber, F_NAMEEQ, CStringGetDatum(options->table));
    ScanKeyInit(&keys[1], Anum_pg_class_relnamespace, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(schema));
    List *tables = scan_catalog(RelationRelationId, ClassNameNspIndexId, 2, keys);
    return tables == NIL ? InvalidOid : ((Form_pg_class)linitial(tables))->oid;
}

Form_pg_class catalog_class(Oid relation)
{
    List *rows = scan_by_oid(RelationRelationId, ClassOidIndexId, Anum_pg_class_oid, relation);

    return rows == NIL ? NULL : linitial(rows);
}

List *catalog_children(Oid relation)
{
    List *rows = scan_by_oid(InheritsRelationId, InheritsParentIndexId, Anum_pg_inherits_inhparent, relation);
    List *children = NIL;
    ListCell *cell;

    foreach (cell, rows)
        children = lappend_oid(children, ((Form_pg_inherits)lfirst(cell))->inhrelid);
    list_sort(children, list_oid_cmp);
    return children;
}

List *catalog_parents(Oid relation)
{
    List *rows = scan_by_oid(InheritsRelationId, InheritsRelidSeqnoIndexId, Anum_pg_inherits_inhrelid, relation);
    List *parents = NIL;
    ListCell *cell;

    foreach (cell, rows)
        parents = lappend_oid(parents, ((Form_pg_inherits)lfirst(cell))->inhparent);
    list_sort(parents, list_oid_cmp);
    return parents;
}
