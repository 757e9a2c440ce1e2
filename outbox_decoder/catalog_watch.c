// Invalidation callbacks cannot be unregistered, outlive a failed stream, and fire in the middle of any catalog
// access. So they only count, and hold no pointer that could dangle.
#include "postgres.h"

#include "utils/inval.h"
#include "utils/syscache.h"

#include "catalog_watch.h"

static uint64 generation; // 0 until the callbacks are registered

static void on_relation_change(Datum unused, Oid relation)
{
    generation++;
}

static void on_schema_change(Datum unused, int cache, uint32 hash)
{
    generation++;
}

bool catalog_changed(uint64 *seen)
{
    if (unlikely(generation == 0)) {
        CacheRegisterRelcacheCallback(on_relation_change, 0);
        CacheRegisterSyscacheCallback(NAMESPACEOID, on_schema_change, 0);
        generation = 1;
    }
    if (likely(*seen == generation))
        return false;
    *seen = generation;
    return true;
}
