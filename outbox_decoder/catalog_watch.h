// Tells a cache of catalog contents what may have changed.
#ifndef OUTBOX_CATALOG_WATCH_H
#define OUTBOX_CATALOG_WATCH_H

// They are called in the middle of any catalog access, so they may only take note.
typedef struct CatalogWatcher {
    void (*on_relation_change)(void *cache, Oid relation); // InvalidOid stands for every relation
    void (*on_schema_change)(void *cache);
    void *cache;
} CatalogWatcher;

// Lasts as long as the current memory context, which must also hold the cache.
void catalog_watch(CatalogWatcher watcher);

#endif
