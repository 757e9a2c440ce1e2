// Tells caches of catalog contents when to start afresh.
#ifndef OUTBOX_CATALOG_WATCH_H
#define OUTBOX_CATALOG_WATCH_H

// Whether any relation or schema may have changed since the last call with this `seen`, which starts as 0.
bool catalog_changed(uint64 *seen);

#endif
