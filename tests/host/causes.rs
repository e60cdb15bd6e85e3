//! Each reproducer gets its cause as the first finding, and loses the memory when the remedy is followed.

use crate::support::*;

/// Makes two tests of each script: one on the distribution's PostgreSQL, and one on 18.
macro_rules! reproducers {
    ($($directory:literal { $($name:ident)* })*) => {
        const LISTED: &[&str] = &[$($(concat!($directory, "/", stringify!($name)),)*)*];

        $($(#[test]
        fn $name() {
            named(concat!($directory, "/", stringify!($name))).check(&Postgres::usual());
        })*)*

        mod on_18 {
            use super::*;

            $($(#[test]
            #[ignore = "needs scripts/test --all"]
            fn $name() {
                named(concat!($directory, "/", stringify!($name))).check(&Postgres::fetched("extended-18"));
            })*)*
        }
    };
}

fn named(name: &str) -> Reproducer {
    Reproducer::named(&name.replace('_', "-"))
}

// The other incidents are in incidents.rs, which asks more of them.
reproducers! {
    "causes" {
        aggregate_sort analyze cluster_sort copy_in_value decoded_subtransactions foreign_fetch
        foreign_key_check function_plans function_recursion function_result generic_plans gin_build
        hash_aggregate hash_aggregate_state hash_join hash_join_batches held_cursor index_sort invalidations
        join_search large_message large_objects large_value logical_decoding long_list many_alterations
        many_plan_nodes many_statements memoize notifications open_cursors or_arms parallel_vacuum
        partition_planning partition_routing partitionwise_planning python_objects recursive_union
        regular_expressions set_operation sort stored_rows subtransactions trigger_queue trigger_recursion
        union_branches vacuum window_aggregate xml_document
    }
    "incidents" {
        bytea_copy_out hashagg_array_agg hnsw_build idle_connections ispell_per_session ivfflat_lists
        multirow_insert not_in_hashed_subplan pgss_text_file plpython_execute postgis_union
    }
}

#[test]
fn every_script_is_played() {
    for Reproducer { name, .. } in Reproducer::all() {
        let in_incidents = format!("\"{}\"", name.trim_start_matches("incidents/"));
        let is_listed = LISTED.contains(&name.replace('-', "_").as_str());
        assert!(is_listed || include_str!("incidents.rs").contains(&in_incidents), "{name}");
    }
}

#[test]
#[ignore = "needs scripts/test --all"]
fn the_data_of_each_script_is_kept_for_the_guests() {
    Reproducer::all().iter().filter(|reproducer| reproducer.is_a_runaway()).for_each(Reproducer::keep_data);
}

#[test]
fn a_session_that_is_never_at_rest_still_has_its_cursors_named() {
    let cluster = Cluster::start(&[]);
    let script = "BEGIN;
        SELECT format('DECLARE c%s CURSOR FOR SELECT upper(relname) FROM pg_class WHERE oid > %s', g, g) FROM generate_series(1, 4000) g \\gexec
        SET application_name = busy;
        SELECT 'SELECT ' || g FROM generate_series(1, 2000000) g \\gexec";
    std::fs::write(cluster.path("script"), script).unwrap();
    let _client = Guard::spawn(cluster.psql().args(["-o", "/dev/null", "-f"]).arg(cluster.path("script")));
    cluster.wait_until_true("count(*) = 1 FROM pg_stat_activity WHERE application_name = 'busy' AND query NOT LIKE '%series%' AND query LIKE 'SELECT%'");
    let recorder = cluster.record(&[]);
    let first = recorder.wait_for("a finding", |report| report.list("findings").first().cloned());
    assert_eq!(first["cause"], "open-cursors", "{first:#}");
}
