/* Prints one major's fields of `Layout` (src/postgres/layout.rs). Run by generate-layouts. */
#include "postgres.h"

#include "commands/progress.h"
#include "executor/instrument.h"
#include "libpq/libpq-be.h"
#include "nodes/memnodes.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "storage/buf_internals.h"
#include "storage/pg_shmem.h"
#include "storage/proc.h"

#undef printf
#define VALUE(name, value) printf(#name ": %ld,\n", (long)(value))
#define OFFSET(name, type, field) VALUE(name, offsetof(type, field))
#define ABSENT(name) printf(#name ": None,\n")
#define PRESENT(name, value) printf(#name ": Some(%ld),\n", (long)(value))
#define FIXED(type, field, offset) _Static_assert(offsetof(type, field) == offset, #field " moved")

/* The code relies on these being the same in every major. */
FIXED(MemoryContextData, mem_allocated, 8);
FIXED(MemoryContextData, methods, 16);
FIXED(MemoryContextData, parent, 24);
FIXED(MemoryContextData, firstchild, 32);
FIXED(MemoryContextData, prevchild, 40);
FIXED(MemoryContextData, nextchild, 48);
FIXED(MemoryContextData, name, 56);
FIXED(MemoryContextData, ident, 64);
FIXED(PgBackendStatus, st_procpid, 4);
FIXED(PgBackendStatus, st_backendType, 8);
FIXED(PgBackendStatus, st_proc_start_timestamp, 16);
FIXED(PgBackendStatus, st_activity_start_timestamp, 32);
FIXED(PgBackendStatus, st_state_start_timestamp, 40);
FIXED(PgBackendStatus, st_databaseid, 48);
FIXED(PgBackendStatus, st_userid, 52);
FIXED(PgBackendStatus, st_clientaddr, 56);
FIXED(PgBackendStatus, st_state, 232);
FIXED(PgBackendStatus, st_appname, 240);
FIXED(PgBackendStatus, st_activity_raw, 248);
FIXED(PgBackendStatus, st_progress_command, 256);
FIXED(PgBackendStatus, st_progress_param, 264);
FIXED(PGShmemHeader, totalsize, 8);
FIXED(PGShmemHeader, index, 32);
FIXED(ShmemIndexEnt, location, 48);
FIXED(ShmemIndexEnt, size, 56);
FIXED(BufferDesc, state, 24);
FIXED(BufferUsage, shared_blks_read, 8);
FIXED(BufferUsage, shared_blks_dirtied, 16);
FIXED(BufferUsage, temp_blks_written, 72);
FIXED(WalUsage, wal_fpi, 8);
FIXED(WalUsage, wal_bytes, 16);
FIXED(BackgroundWorker, bgw_type, 96);
FIXED(Port, user_name, offsetof(Port, database_name) + 8);
_Static_assert(sizeof(MemoryContextData) == 80, "context header");
_Static_assert(sizeof(BufferDescPadded) == 64, "buffer descriptor");
_Static_assert(BUF_USAGECOUNT_SHIFT == 18 && BM_DIRTY == 1 << 23 && BM_VALID == 1 << 24, "buffer state");
_Static_assert(PROGRESS_COMMAND_VACUUM == 1 && PROGRESS_VACUUM_NUM_INDEX_VACUUMS == 4, "progress");
_Static_assert(PROGRESS_VACUUM_PHASE == 0 && PROGRESS_VACUUM_PHASE_FINAL_CLEANUP == 6, "phases");

int main(void)
{
	VALUE(major, PG_VERSION_NUM / 10000);
	VALUE(status_size, sizeof(PgBackendStatus));
#if PG_VERSION_NUM >= 140000
	PRESENT(status_query_id, offsetof(PgBackendStatus, st_query_id));
#else
	ABSENT(status_query_id);
#endif
	OFFSET(port_database, Port, database_name);
	OFFSET(proc_pid, PGPROC, pid);
	OFFSET(proc_leader, PGPROC, lockGroupLeader);
	VALUE(tag_alloc_set, T_AllocSetContext);
	VALUE(tag_generation, T_GenerationContext);
	VALUE(tag_slab, T_SlabContext);
#if PG_VERSION_NUM >= 170000
	PRESENT(tag_bump, T_BumpContext);
#else
	ABSENT(tag_bump);
#endif
	return 0;
}
