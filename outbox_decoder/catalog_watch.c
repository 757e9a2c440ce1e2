// The server's invalidation callbacks cannot be unregistered, and a stream that fails is not told to shut down. So
// they are registered once for the process, and a watcher leaves their list when its memory goes.
#include "postgres.h"

#include "lib/ilist.h"
#include "utils/inval.h"
#include "utils/syscache.h"

#include "catalog_watch.h"

typedef struct Watch {
    CatalogWatcher watcher;
    dlist_node node;
    MemoryContextCallback on_free;
} Watch;

static dlist_head watches = DLIST_STATIC_INIT(watches);

static void on_relation_change(Datum unused, Oid relation)
{
    dlist_iter each;

    dlist_foreach(each, &watches)
    {
        const Watch *watch = dlist_container(Watch, node, each.cur);

        watch->watcher.on_relation_change(watch->watcher.cache, relation);
    }
}

static void on_schema_change(Datum unused, int cache, uint32 hash)
{
    dlist_iter each;

    dlist_foreach(each, &watches)
    {
        const Watch *watch = dlist_container(Watch, node, each.cur);

        watch->watcher.on_schema_change(watch->watcher.cache);
    }
}

static void end_watch(void *watch)
{
    dlist_delete(&((Watch *)watch)->node);
}

void catalog_watch(CatalogWatcher watcher)
{
    static bool registered;
    Watch *watch = palloc(sizeof *watch);

    if (!registered) {
        CacheRegisterRelcacheCallback(on_relation_change, 0);
        CacheRegisterSyscacheCallback(NAMESPACEOID, on_schema_change, 0);
        registered = true;
    }
    *watch = (Watch){.watcher = watcher, .on_free = {.func = end_watch, .arg = watch}};
    MemoryContextRegisterResetCallback(CurrentMemoryContext, &watch->on_free);
    dlist_push_tail(&watches, &watch->node);
}
