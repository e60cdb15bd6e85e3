-- A script of 60,000 statements arrives as one message, and the parse trees of all of them stay until the last has run.
-- -v fix=1 sends 1,000 at a time.
-- cause: long-statement
\set ON_ERROR_STOP on
\set QUIET on
CREATE UNLOGGED TABLE prices (item int, shop int, amount numeric, note text);
\connect
\set statement 'format($$INSERT INTO prices (item, shop, amount, note) VALUES (%s, 1, 2.5, NULL);$$, g)'
SELECT pg_backend_pid() AS pid \gset
\echo @work :pid
\if :{?fix}
SELECT string_agg(:statement, '') FROM generate_series(1, 60000) g GROUP BY g / 1000 \gexec
\else
SELECT string_agg(:statement, '') FROM generate_series(1, 60000) g \gexec
\endif
\echo @done
\! sleep 2
