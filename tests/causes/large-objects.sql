-- One transaction opens a large object 100,000 times and never closes it: each descriptor stays, with its snapshot.
-- -v fix=1 closes each.
-- cause: large-objects
-- no runaway: it takes too little
\set ON_ERROR_STOP on
\set QUIET on
SELECT lo_from_bytea(4242, 'contents') \g /dev/null
\connect
SELECT pg_backend_pid() AS pid \gset
\echo @work :pid
\if :{?fix}
DO $$ DECLARE fd int; BEGIN FOR i IN 1..100000 LOOP fd := lo_open(4242, x'40000'::int); PERFORM loread(fd, 8); PERFORM lo_close(fd); END LOOP; END $$;
\else
DO $$ DECLARE fd int; BEGIN FOR i IN 1..100000 LOOP fd := lo_open(4242, x'40000'::int); PERFORM loread(fd, 8); END LOOP; END $$;
\endif
\echo @done
\! sleep 2
