// What differs between PostgreSQL 15, 16, 17 and 18.
#ifndef OUTBOX_COMPAT_H
#define OUTBOX_COMPAT_H

#include "access/xlogreader.h"
#include "replication/reorderbuffer.h"
#include "replication/snapbuild.h"

#if PG_VERSION_NUM < 150000
#error "outbox_decoder needs PostgreSQL 15 or later"
#endif

// See require_fixed_server().
#if PG_MAJORVERSION_NUM == 15
#define OLDEST_MINOR_RELEASE 14
#elif PG_MAJORVERSION_NUM == 16
#define OLDEST_MINOR_RELEASE 10
#elif PG_MAJORVERSION_NUM == 17
#define OLDEST_MINOR_RELEASE 6
#else
#define OLDEST_MINOR_RELEASE 0
#endif

// The prefilter leans on details of decode.c, so it is on by default only where its differential test has run.
#define PREFILTER_IS_TESTED (PG_VERSION_NUM < 190000)

// From 16 the server sends keepalives by itself while it replays a long transaction.
#define SERVER_REPORTS_PROGRESS (PG_VERSION_NUM >= 160000)

// 18 calls stream_abort_cb for a spilled subtransaction of an aborted transaction, even with streaming off.
#define SERVER_NEEDS_STREAM_ABORT (PG_VERSION_NUM >= 180000)

#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#define RECORD_FILE_NUMBER(reader) (XLogRecGetBlock(reader, 0)->rlocator.relNumber)
#define COMMITTED_CATALOG_SNAPSHOT(builder) SnapBuildGetOrBuildSnapshot(builder)
#else
// 15 does not mark a library's entry points for export.
#undef PGDLLEXPORT
#define PGDLLEXPORT __attribute__((visibility("default")))
#define RECORD_FILE_NUMBER(reader) (XLogRecGetBlock(reader, 0)->rnode.relNode)
#define COMMITTED_CATALOG_SNAPSHOT(builder) SnapBuildGetOrBuildSnapshot(builder, InvalidTransactionId)
#endif

#if PG_VERSION_NUM >= 170000
#define INSERTED_TUPLE(change) ((change)->data.tp.newtuple)
#else
#define INSERTED_TUPLE(change) (&(change)->data.tp.newtuple->tuple)
#endif

#if PG_VERSION_NUM >= 180000
#define IS_VIRTUAL_COLUMN(attribute) ((attribute)->attgenerated == ATTRIBUTE_GENERATED_VIRTUAL)
#else
#define IS_VIRTUAL_COLUMN(attribute) false
#endif

#endif
