//! How soon the guard signals, as timed by the backend itself.

use super::*;

/// Touches one page after another. Its error is the microseconds from passing `limit` to the signal.
const RUN_AWAY: &str = r#"
    extern volatile int QueryCancelPending;
    extern long GetCurrentTimestamp(void);
    long limit = PG_GETARG_INT64(0), private = 0, crossed = 0;
    char line[256], *memory = malloc(4 * limit);
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "RssAnon: %ld", &private);
    fclose(status);
    for (long at = 0; !QueryCancelPending && at < 4 * limit; at += 4096) {
        ((volatile char *) memory)[at] = 1;
        if (!crossed && private * 1024 + at >= limit) crossed = GetCurrentTimestamp();
    }
    long signalled = GetCurrentTimestamp();
    free(memory);
    QueryCancelPending = 0;
    elog(ERROR, "%ld", signalled - crossed);"#;

pub fn reaction() {
    let cluster = Cluster::start(&["max_connections = 1100"]);
    cluster.c_function("run_away", "bigint", RUN_AWAY);
    for idle in [0, 1000] {
        let _idle = (idle > 0).then(|| cluster.idle_connections(idle, "SELECT 1"));
        let (_recorder, mut session) = (cluster.record(&["--guard-limit", "200MB"]), cluster.session());
        let times = Vec::from_iter((0..41).map(|round| {
            // The runs fall at every point between two ticks.
            pause(100 + round * 17);
            let error = session.attempt(&format!("SELECT run_away({})", 200 * MB)).unwrap_err();
            error.rsplit(' ').next().unwrap().parse::<f64>().unwrap() / 1e3
        }));
        let worst = times.iter().copied().fold(0.0, f64::max);
        println!(
            "from the line to the signal, with {idle} idle backends: {} ms, at worst {worst:.1}",
            Spread::of(times)
        );
    }
}
