// Tells whether readers can see a transaction that WAL shows as committed, without waiting for the answer.
#pragma once

#include "source/source.h"

typedef struct Visibility Visibility;

Visibility *visibility_open(const Settings *settings, const Table *table, const Db *beside, GError **error);
void visibility_close(Visibility *visibility);

// The table has changed, so the next transaction is not taken on trust.
void visibility_distrust(Visibility *visibility);

// STEP_ROW if it is visible, STEP_IDLE if that is not known yet, or STEP_FAILED. After STEP_IDLE, ask again about the
// same transaction when the `fd` or the `read_at` that this sets in `source` says so.
Step visibility_check(Visibility *visibility, uint32_t xid, Source *source, GError **error);
