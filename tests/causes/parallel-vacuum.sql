-- A parallel VACUUM lists the dead rows in dynamic shared memory, in far less of it from PostgreSQL 17 on.
-- -v fix=4MB lowers maintenance_work_mem to that.
-- cause: vacuum
-- until: 16
-- no runaway: it takes too little
\set ON_ERROR_STOP on
\set QUIET on
CREATE UNLOGGED TABLE jobs (id int) WITH (autovacuum_enabled = off);
CREATE INDEX ON jobs (id) WHERE id < 1000;
CREATE INDEX ON jobs (id DESC) WHERE id < 1000;
BEGIN;
INSERT INTO jobs SELECT generate_series(1, 4500000);
ROLLBACK;
\connect
SET maintenance_work_mem = '256MB'; SET min_parallel_index_scan_size = 0;
SELECT pg_backend_pid() AS pid \gset
\echo @work :pid
\if :{?fix}
SET maintenance_work_mem = :'fix';
\endif
VACUUM (PARALLEL 1, TRUNCATE off) jobs;
\echo @done
\! sleep 2
